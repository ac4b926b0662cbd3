//! Rules that change while they drop, or are very many.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use kptrace_lab::{
    Lab,
    client::Sees,
    cluster::{Mode, objects::Pod},
    load::{RawSyns, paced},
    network::plan::{NODE_PORT, Node},
    watch::{Output, Watch},
};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

tests![
    a_reload_of_iptables_blames_no_innocent_rule,
    nor_of_legacy_tables,
    nor_of_native_rules,
    the_rule_after_a_long_block_list_is_named,
    a_short_gap_in_endpoints_is_no_firewalls_doing,
    nor_in_nftables_mode,
];

const SYNS: u32 = 200;

fn a_reload_of_iptables_blames_no_innocent_rule() -> Result<()> {
    reload_iptables(Mode::IptablesNft)
}

fn nor_of_legacy_tables() -> Result<()> {
    reload_iptables(Mode::IptablesLegacy)
}

fn reload_iptables(mode: Mode) -> Result<()> {
    let rules = ["--dport 22 -j ACCEPT", "--dport 25 -j DROP", "--dport 8443 -j DROP"];
    let script = |order: &[&str]| {
        let rules: String = order.iter().map(|rule| format!("-A FORWARD -p tcp {rule}\n")).collect();
        format!("echo '*filter\n{rules}COMMIT' | iptables-restore")
    };
    drop_while_reloading(mode, rules, script)
}

fn nor_of_native_rules() -> Result<()> {
    let script = |order: &[&str]| {
        let chain = format!(
            "chain through {{ type filter hook forward priority 0; tcp dport {}; }}",
            order.join("; tcp dport ")
        );
        format!("nft 'add table inet site; delete table inet site; table inet site {{ {chain}; }}'")
    };
    drop_while_reloading(Mode::Nftables, ["22 accept", "25 drop", "8443 drop"], script)
}

/// `script` loads the rules in the order given. Only that for port 8443 drops the SYNs.
fn drop_while_reloading(mode: Mode, mut rules: [&str; 3], script: impl Fn(&[&str]) -> String + Sync) -> Result<()> {
    let mut lab = Lab::start(mode)?;
    lab.freeze(Node::Master1)?;
    let (node, is_done) = (lab.master1(), AtomicBool::new(false));
    node.sh(&script(&rules))?;
    let watch = Watch::start(node, &PORT)?;
    thread::scope(|scope| {
        let reloading = scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                thread::sleep(Duration::from_millis(500));
                rules.rotate_left(1);
                node.sh(&script(&rules))?;
            }
            anyhow::Ok(())
        });
        let sent = send_syns(&lab);
        is_done.store(true, Ordering::Relaxed);
        reloading.join().unwrap_or_else(|why| std::panic::resume_unwind(why)).and(sent)
    })?;
    let output = watch.conclude(require_all_dropped)?;
    let named: Vec<_> = output.records.iter().filter_map(filter_rule).collect();
    ensure!(!named.is_empty() && named.iter().all(|text| text.contains("8443")), "the rules named are {named:?}");
    Ok(())
}

fn the_rule_after_a_long_block_list_is_named() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    lab.freeze(Node::Master1)?;
    let blocked: String =
        (0..3000).map(|at| format!("-A FORWARD -s 100.64.{}.{} -j DROP\n", at / 250, at % 250)).collect();
    fs::write(
        lab.master1().file("blocked"),
        format!("*filter\n{blocked}-A FORWARD -p tcp --dport 8443 -j DROP\nCOMMIT\n"),
    )?;
    lab.master1().sh("iptables-restore ~/blocked")?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    send_syns(&lab)?;
    let is_named = |attempt: &&Value| {
        attempt["rule"]["position"] == 3001 && filter_rule(attempt).is_some_and(|it| it.contains("8443"))
    };
    let check = |output: &Output| {
        require_all_dropped(output)?;
        let unnamed = output.attempts().into_iter().find(|attempt| !is_named(attempt));
        ensure!(unnamed.is_none(), "an attempt lacks the rule: {unnamed:?}");
        Ok(())
    };
    watch.conclude(check).map(drop)
}

fn a_short_gap_in_endpoints_is_no_firewalls_doing() -> Result<()> {
    gap_in_endpoints(Mode::IptablesNft)
}

fn nor_in_nftables_mode() -> Result<()> {
    gap_in_endpoints(Mode::Nftables)
}

/// kube-proxy's reject has come and gone before kptrace can read it.
fn gap_in_endpoints(mode: Mode) -> Result<()> {
    let mut lab = Lab::start(mode)?;
    let mut watch = Watch::start(lab.master1(), &PORT)?;
    watch.process.signal(Signal::STOP)?;
    lab.apply_pod(Pod { ready: false, ..Pod::default() })?;
    lab.sync()?;
    let port = lab.connect(Node::Master1.node_port(), &Sees::Refused)?.source_port;
    lab.apply_pod(Pod::default())?;
    lab.sync()?;
    watch.process.signal(Signal::CONT)?;
    let expected = serde_json::json!({"cause": {"code": "no-endpoints", "certainty": "inferred"}});
    watch.conclude(|output| require_attempts(output, &[port], &expected)).map(drop)
}

fn send_syns(lab: &Lab) -> Result<()> {
    let mut raw = RawSyns::new(lab.client(), (Node::Master1.addresses().v4, NODE_PORT))?;
    paced(SYNS, 50, |number| raw.send(number, RawSyns::sequence(number))).map(drop)
}

fn require_all_dropped(output: &Output) -> Result<()> {
    let dropped = output.attempts().iter().filter(|attempt| attempt["cause"]["code"] == "firewall-drop").count();
    ensure!(dropped == SYNS as usize, "{dropped} of {SYNS} SYNs are a firewall's drop");
    Ok(())
}

/// The text of the record's rule, unless that is the one that translated.
fn filter_rule(record: &Value) -> Option<&str> {
    let is_filter = record["rule"]["table"] == "filter" || record["rule"]["table"] == "site";
    is_filter.then(|| record["rule"]["text"].as_str().unwrap_or_default())
}
