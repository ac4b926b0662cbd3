//! `kptrace explain`, on a live node and on the rules saved from it.

use std::{
    io::Write,
    process::{Output, Stdio},
};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{Lab, cluster::Mode, host::Host, network::plan::Node, scenario::pattern, watch};
use serde_json::{Value, json};

use crate::support::*;

tests![
    silent_master_and_twin_with_iptables_nft,
    silent_master_and_twin_with_iptables_legacy,
    silent_master_and_twin_with_nftables,
    a_native_rule_is_judged,
    the_source_decides_the_device,
    the_kernels_settings_count_on_a_live_node,
    the_suggested_accept_opens_nothing_else,
    each_endpoint_is_a_branch,
    an_undecided_match_is_not_guessed,
    one_table_is_not_enough,
    a_listing_gives_what_it_shows,
    what_is_no_dump_is_refused,
    a_policy_agents_drop_is_a_network_policy,
    two_ends_that_exclude_each_other_are_both_in_doubt,
    a_port_that_is_not_served_over_tcp_is_said_to_be,
    what_an_old_iptables_misprints_is_not_believed,
    a_whole_listing_is_judged,
];

const RULES: &str = include_str!("../../rules/kube-proxy.save");

fn passes() -> Value {
    json!({"handled_by": "dnat", "dnat": {"ip": "10.32.2.2"}, "service": {"name": "kubernetes-dashboard"}, "cause": null, "doubt": null})
}

fn silent_master_and_twin_with_iptables_nft() -> Result<()> {
    silent_master_and_twin(Mode::IptablesNft)
}

fn silent_master_and_twin_with_iptables_legacy() -> Result<()> {
    silent_master_and_twin(Mode::IptablesLegacy)
}

fn silent_master_and_twin(mode: Mode) -> Result<()> {
    let mut lab = Lab::start(mode)?;
    // The twin has the same policy, and still has its jump to KUBE-FORWARD.
    lab.master1().sh("iptables -P FORWARD DROP")?;
    let require = |node: &Host, expected: &Value| {
        pattern::require(expected, &only(live(node)?)?).context("live")?;
        pattern::require(expected, &only(saved(&node.sh("iptables-save -c")?, &[])?)?).context("from a file")
    };
    require(lab.master1(), &passes())?;
    silence_master1(&mut lab)?;
    require(lab.master1(), &dropped_by_policy())?;
    require(lab.master1(), &json!({"outcome": "dropped", "cause": {"certainty": "inferred"}, "doubt": null}))?;
    mend(&lab)
}

fn silent_master_and_twin_with_nftables() -> Result<()> {
    let mut lab = Lab::start(Mode::Nftables)?;
    pattern::require(&passes(), &only(live(lab.master1())?)?)?;
    silence_master1(&mut lab)?;
    pattern::require(&dropped_by_policy(), &only(live(lab.master1())?)?)?;
    for listing in ["nft list ruleset", "nft -a list ruleset", "nft -j list ruleset", "iptables-save; nft list ruleset"]
    {
        pattern::require(&dropped_by_policy(), &only(saved(&lab.master1().sh(listing)?, &[])?)?).context(listing)?;
    }
    mend(&lab)
}

/// The printed fix must change both the prediction and what a client sees.
fn mend(lab: &Lab) -> Result<()> {
    let branch = only(live(lab.master1())?)?;
    lab.master1().sh(branch["cause"]["fix"]["command"].as_str().context("the fix has no command")?)?;
    pattern::require(&passes(), &only(live(lab.master1())?)?)?;
    lab.visit_dashboard()?;
    lab.master1().sh(branch["cause"]["fix"]["undo"].as_str().context("the fix has no undo")?)?;
    pattern::require(&dropped_by_policy(), &only(live(lab.master1())?)?)
}

fn a_native_rule_is_judged() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    lab.master1().sh("nft add table inet site
        nft 'add chain inet site through { type filter hook forward priority 10; }'
        nft add rule inet site through tcp dport 25 drop")?;
    pattern::require(&passes(), &only(live(lab.master1())?)?)?;
    lab.master1().sh("nft add rule inet site through iifname eth0 drop")?;
    let dropped = json!({"cause": {"code": "firewall-drop"}, "rule": {"table": "site", "position": 2}, "doubt": null});
    pattern::require(&dropped, &only(live(lab.master1())?)?)
}

fn the_source_decides_the_device() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    lab.master1().sh("iptables -I FORWARD -i cni0 -o flannel.1 -j DROP")?;
    let from = |client| only(explain_on(lab.master1(), &["--port", "443", "--to", "10.96.0.10", "--from", client])?);
    pattern::require(&json!({"cause": {"code": "firewall-drop"}, "doubt": null}), &from("10.32.1.9")?)?;
    pattern::require(&passes(), &from("192.168.50.100")?)
}

fn the_kernels_settings_count_on_a_live_node() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    lab.freeze(Node::Master1)?;
    for (fault, code) in [
        ("ip route add blackhole 10.32.2.2", "no-route"),
        ("echo 0 > /proc/sys/net/ipv4/ip_forward", "forwarding-disabled"),
        ("iptables -t nat -F PREROUTING", "rules-missing"),
        ("iptables -t nat -F KUBE-NODEPORTS", "rules-missing"),
    ] {
        lab.master1().sh(fault)?;
        pattern::require(&json!({"cause": {"code": code}}), &only(live(lab.master1())?)?)?;
    }
    Ok(())
}

/// The accept must not open a connection between two pods that only shares the port's number.
fn the_suggested_accept_opens_nothing_else() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    lab.freeze(Node::Master1)?;
    let node = lab.master1();
    node.sh("iptables -I FORWARD -j REJECT")?;
    let direct = ["--to", "10.32.2.2", "--from", "10.32.1.9"];
    for path in [only(live(node)?)?, only(saved(&node.sh("iptables-save")?, &[])?)?] {
        let command = |name: &str| path["cause"]["fix"][name].as_str().context("the fix has no command");
        node.sh(command("command")?)?;
        lab.visit_dashboard()?;
        let other = only(live_with(node, &direct)?)?;
        pattern::require(&json!({"cause": {"code": "firewall-reject"}}), &other)?;
        node.sh(command("undo")?)?;
    }
    Ok(())
}

fn each_endpoint_is_a_branch() -> Result<()> {
    let other =
        "-A KUBE-SVC-4HQ2X6RJ753IMQ2F -m statistic --mode random --probability 0.25 -j KUBE-SEP-35YLT6QRN7J26WQ7";
    let branches = saved(&with_first("-A KUBE-SVC-4HQ2X6RJ753IMQ2F", other), &[])?;
    let expected = json!([
        {"dnat": {"ip": "10.32.2.250"}, "probability": 0.25, "assumptions": []},
        {"dnat": {"ip": "10.32.2.2"}, "probability": 0.75, "doubt": null},
    ]);
    ensure!(branches.len() == 2, "expected two branches: {branches:?}");
    pattern::require(&expected, &branches.into())
}

fn an_undecided_match_is_not_guessed() -> Result<()> {
    let rules = with_first("-A FORWARD", "-A FORWARD -s 198.51.100.0/24 -j DROP");
    let open = saved(&rules, &[])?;
    ensure!(open.len() == 2 && open.iter().all(|branch| branch["doubt"].is_string()), "expected two doubts: {open:?}");
    pattern::require(&passes(), &only(saved(&rules, &["--from", "203.0.113.9"])?)?)?;
    let dropped = json!({"cause": {"code": "firewall-drop"}, "rule": {"position": 1}, "doubt": null});
    pattern::require(&dropped, &only(saved(&rules, &["--from", "198.51.100.9"])?)?)
}

fn one_table_is_not_enough() -> Result<()> {
    let branch = only(saved("-P INPUT DROP\n-P FORWARD ACCEPT\n-P OUTPUT ACCEPT\n", &[])?)?;
    ensure!(pattern::text(&branch["doubt"]).contains("nat table"), "the lack of nat is no doubt: {branch}");
    Ok(())
}

fn a_listing_gives_what_it_shows() -> Result<()> {
    let listing = "KUBE-SVC-ABC tcp -- 0.0.0.0/0 0.0.0.0/0 /* shop/web: */ tcp dpt:30465\n\
                   DNAT tcp -- 0.0.0.0/0 0.0.0.0/0 /* shop/db: */ tcp to:10.32.0.4:5432\n\
                   DNAT tcp -- 0.0.0.0/0 0.0.0.0/0 /* shop/web: */ tcp to:10.32.0.3:8443\n";
    let fragment = only(saved(listing, &[])?)?;
    pattern::require(&json!({"type": "fragment", "service": {"namespace": "shop", "name": "web"}}), &fragment)?;
    ensure!(fragment["endpoints"] == json!([{"ip": "10.32.0.3", "port": 8443}]), "wrong endpoints: {fragment}");
    ensure!(pattern::text(&fragment["doubt"]).contains("iptables-save"), "no command gives the rest: {fragment}");
    Ok(())
}

fn what_is_no_dump_is_refused() -> Result<()> {
    require_error("", "iptables-save")?;
    require_error("apiVersion: v1\nkind: Service\n", "expected the output of `iptables-save`")?;
    require_error(&RULES[..RULES.find("-A KUBE-SERVICES").context("the rules have no Services")?], "whole nat table")
}

fn a_policy_agents_drop_is_a_network_policy() -> Result<()> {
    let rules = with_first("-A FORWARD", "-A FORWARD -j AZURE-NPM\n-A AZURE-NPM -d 10.32.2.2/32 -j DROP");
    let rules = rules.replacen(":KUBE-FORWARD", ":AZURE-NPM - [0:0]\n:KUBE-FORWARD", 1);
    pattern::require(
        &json!({"cause": {"code": "network-policy", "fix": {"command": null}}}),
        &only(saved(&rules, &[])?)?,
    )
}

fn two_ends_that_exclude_each_other_are_both_in_doubt() -> Result<()> {
    let reject = r#"-d 10.96.0.9/32 -p tcp -m comment --comment "shop/empty has no endpoints" --dport 30465 -j REJECT"#;
    let rules = with_first(
        "-A FORWARD",
        &format!("-A FORWARD -m set --match-set closed dst -j DROP\n-A KUBE-SERVICES {reject}"),
    );
    let branches = saved(&rules, &["--to", "10.96.0.9"])?;
    let outcomes: Vec<_> = branches.iter().map(|it| (it["outcome"].as_str(), it["doubt"].is_string())).collect();
    ensure!(outcomes == [(Some("dropped"), true), (Some("refused"), true)], "{branches:#?}");
    Ok(())
}

fn a_port_that_is_not_served_over_tcp_is_said_to_be() -> Result<()> {
    let udp_only = only(saved(&RULES.replace("-p tcp", "-p udp").replace("-m tcp", "-m udp"), &[])?)?;
    ensure!(pattern::text(&udp_only["cause"]["summary"]).contains("UDP only"), "{udp_only}");
    let other_port = only(saved(&RULES.replace("30465", "30466"), &[])?)?;
    ensure!(
        other_port["cause"].is_null() && other_port.to_string().contains("no Service has port 30465"),
        "{other_port}"
    );
    let cluster_ip = only(saved(RULES, &["--to", "10.96.0.10"])?)?;
    pattern::require(&json!({"cause": {"code": "wrong-service-port"}}), &cluster_ip)
}

fn what_an_old_iptables_misprints_is_not_believed() -> Result<()> {
    let without_marks =
        RULES.replace(" -m mark ! --mark 0x4000/0x4000", "").replace(" -m mark --mark 0x4000/0x4000", "");
    let garbled = RULES.replace("10.32.2.2:8443\n", ":0 --persistent --to-destination 0.0.0.0:0\n");
    for (rules, reason) in [(without_marks, "-m mark"), (garbled, "too old")] {
        let branch = only(saved(&rules, &[])?)?;
        pattern::require(&json!({"service": {"name": "kubernetes-dashboard"}}), &branch)?;
        ensure!(pattern::text(&branch["doubt"]).contains(reason), "no doubt about `{reason}`: {branch}");
    }
    Ok(())
}

fn a_whole_listing_is_judged() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let listing = |lab: &Lab| only(saved(&lab.master1().sh("iptables -t nat -nvL; iptables -nvL")?, &[])?);
    pattern::require(&passes(), &listing(&lab)?)?;
    silence_master1(&mut lab)?;
    pattern::require(&dropped_by_policy(), &listing(&lab)?)
}

/// The saved rules, with `rule` before the first that starts with `start`.
fn with_first(start: &str, rule: &str) -> String {
    RULES.replacen(start, &format!("{rule}\n{start}"), 1)
}

fn live(node: &Host) -> Result<Vec<Value>> {
    live_with(node, &[])
}

fn live_with(node: &Host, arguments: &[&str]) -> Result<Vec<Value>> {
    explain_on(node, &[&PORT, arguments].concat())
}

fn explain_on(node: &Host, arguments: &[&str]) -> Result<Vec<Value>> {
    let mut process = node.spawn(watch::kptrace()?.args(["explain", "--output", "json"]).args(arguments))?;
    ensure!(process.wait()?.success(), "explain failed\n{}", process.log());
    records(&process.stdout_text())
}

fn saved(rules: &str, arguments: &[&str]) -> Result<Vec<Value>> {
    let output = run_on(rules, arguments)?;
    ensure!(output.status.success(), "explain failed: {}", String::from_utf8_lossy(&output.stderr));
    records(&String::from_utf8(output.stdout)?)
}

fn require_error(rules: &str, words: &str) -> Result<()> {
    let output = run_on(rules, &[])?;
    let error = String::from_utf8(output.stderr)?;
    ensure!(output.status.code() == Some(1) && error.contains(words), "expected an error with `{words}`: {error}");
    Ok(())
}

fn run_on(rules: &str, arguments: &[&str]) -> Result<Output> {
    let mut command = std::process::Command::new(watch::binary()?);
    command.args(["explain", "--output", "json", "--rules", "-"]).args(PORT).args(arguments);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().context("no stdin")?.write_all(rules.as_bytes())?;
    Ok(child.wait_with_output()?)
}

fn records(text: &str) -> Result<Vec<Value>> {
    text.lines().map(|line| serde_json::from_str(line).with_context(|| format!("not JSON: {line}"))).collect()
}

fn only(mut records: Vec<Value>) -> Result<Value> {
    ensure!(records.len() == 1, "expected one record: {records:#?}");
    Ok(records.remove(0))
}
