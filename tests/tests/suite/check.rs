//! `kptrace check`: its verdicts and exit statuses, several to a lab.

use anyhow::{Result, ensure};
use kptrace_lab::{
    Lab,
    cluster::{
        Mode,
        objects::{Pod, Service},
    },
    host::Host,
    network::plan::Node,
};
use serde_json::{Value, json};

use crate::{
    ports::{HOST_PORT, Run},
    support::*,
};

tests![in_iptables_mode, in_nftables_mode, every_endpoint_is_tried, what_cannot_be_checked_is_unknown];

const OK: i32 = 0;
const WARNING: i32 = 1;
const CRITICAL: i32 = 2;
const UNKNOWN: i32 = 3;

fn check(lab: &Lab, args: &str, status: i32, lines: Value) -> Result<Run> {
    Run::as_root(lab.master1(), format!("check --output json {args}").trim())?.require(status, lines)
}

fn failing(port: u16, code: &str) -> Value {
    json!({"port": port, "status": "critical", "cause": {"code": code}})
}

fn in_iptables_mode() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let edge = Service { name: "edge".into(), node_port: 30021, cluster_ip: 21, local: true, ..Service::default() };
    lab.apply_service(edge)?;
    lab.apply_pod(Pod { name: "rival".into(), app: "rival".into(), node: Node::Master1, ..Pod::default() })?;
    lab.sync()?;
    let path = json!({"is_traced": true, "pod": {"name": "dashboard"}, "outside": {"status": "ok"}});
    let healthy = json!([{"type": "summary", "status": "ok"}, {"port": 30021, "status": "ok"}, {"port": 30465, "paths": [path, path]}]);
    check(&lab, "", OK, healthy)?;
    Run::as_nobody(lab.master1(), "check --output json")?
        .require(UNKNOWN, json!([{"port": 30465, "status": "unknown"}]))?;
    check(&lab, "--port 30999", UNKNOWN, json!([{"status": "unknown"}]))?;

    silence_master1(&mut lab)?;
    let silent = json!({"cause": {"code": "firewall-drop"}, "paths": [{"local": {"status": "ok"}}]});
    check(&lab, "--service kube-system/kubernetes-dashboard", CRITICAL, json!([silent]))?;
    let text = Run::as_root(lab.master1(), "check")?.stdout;
    let summary = "NODEPORTS CRITICAL - 1 of 2 TCP NodePorts failing: 30465 (firewall-drop) | ok=1 ";
    ensure!(text.starts_with(summary), "the summary does not come first in {text}");
    lab.master1().sh("kubectl delete -n kube-system service edge")?;
    check(
        &lab,
        "--local-only",
        WARNING,
        json!([{"port": 30021, "status": "warning"}, {"port": 30465, "status": "ok"}]),
    )?;

    // Each of these two takes outside clients alone.
    lab.master1().sh(&format!("iptables -P FORWARD ACCEPT{HOST_PORT}"))?;
    check(&lab, "--port 30465", CRITICAL, json!([failing(30465, "foreign-dnat")]))?;
    lab.master1().sh("iptables -t nat -F PREROUTING")?;
    check(&lab, "--port 30465", CRITICAL, json!([failing(30465, "rules-missing")])).map(drop)
}

fn in_nftables_mode() -> Result<()> {
    let mut lab = Lab::start(Mode::Nftables)?;
    check(&lab, "", OK, json!([{"port": 30465, "status": "ok"}]))?;
    lab.master1().set_net_sysctl("ipv4/ip_forward", "0")?;
    check(&lab, "", CRITICAL, json!([failing(30465, "forwarding-disabled")]))?;
    lab.master1().set_net_sysctl("ipv4/ip_forward", "1")?;

    lab.master1()
        .sh("nft 'add table inet guard; add chain inet guard forward { type filter hook forward priority 10; }
        add rule inet guard forward ip saddr 198.51.100.0/24 drop'")?;
    let run = check(&lab, "", UNKNOWN, json!([{"port": 30465, "status": "unknown"}]))?;
    ensure!(run.stdout.contains("guard"), "the chain is not named in {}", run.stdout);
    check(&lab, "--local-only", OK, json!([{"port": 30465, "status": "ok"}]))?;

    let broken = |name: &str, number| Service {
        name: name.into(),
        node_port: 30000 + u16::from(number),
        cluster_ip: number,
        ..Service::default()
    };
    lab.apply_service(Service { app: "nothing".into(), ..broken("empty", 21) })?;
    lab.apply_service(Service { target_port: 9, ..broken("closed", 22) })?;
    lab.sync()?;
    check(&lab, "", CRITICAL, json!([failing(30021, "no-endpoints"), failing(30022, "target-port-closed")])).map(drop)
}

fn every_endpoint_is_tried() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    for (name, node) in [("near", Node::Master1), ("far", Node::Master3)] {
        lab.apply_pod(Pod { name: name.into(), node, ..Pod::default() })?;
    }
    for (name, cluster_ip) in [("inner", 21), ("headless", 0)] {
        lab.apply_service(Service { name: name.into(), node_port: 0, cluster_ip, ..Service::default() })?;
    }
    lab.sync()?;
    let all = "--timeout 2s --port 30465 --service kube-system/inner,kube-system/headless";
    let endpoint = |pod: &str, status: &str| json!({"pod": {"name": pod}, "status": status});
    let port = |name: &str, status: &str| {
        let endpoints = [endpoint("near", status), endpoint("dashboard", "ok"), endpoint("far", "ok")];
        json!({"service": {"name": name}, "status": status, "endpoints": endpoints})
    };
    let ports = |status| json!(["inner", "headless", "kubernetes-dashboard"].map(|name| port(name, status)));
    check(&lab, all, OK, ports("ok"))?;

    // Clients are forwarded, so a rule against the node's own connections takes none of them.
    lab.master1().sh("iptables -I OUTPUT -d 10.32.1.0/24 -m conntrack ! --ctstate DNAT -j REJECT")?;
    check(&lab, "--port 30465", OK, json!([{"endpoints": [endpoint("near", "unknown")]}]))?;
    lab.master1().sh("iptables -D OUTPUT 1")?;

    lab.network.host("near")?.sh("iptables -A INPUT -j DROP")?;
    let run = check(&lab, all, CRITICAL, ports("critical"))?;
    ensure!(run.stdout.contains("30465 (firewall-drop, pod near)"), "the pod is not named in {}", run.stdout);
    Ok(())
}

fn what_cannot_be_checked_is_unknown() -> Result<()> {
    let host = Host::new("master1")?;
    for (args, word) in [
        ("check --port http", "--port"),
        ("-v check --no-such-flag", "--no-such-flag"),
        ("check --services /run/lab/absent", "/run/lab/absent"),
        ("check --no-api", "which NodePorts"),
    ] {
        let Run { status, stdout, .. } = Run::as_root(&host, args)?;
        let is_told = stdout.starts_with("NODEPORTS UNKNOWN - ") && stdout.contains(word);
        ensure!(status == Some(UNKNOWN) && is_told, "`{args}` gave {status:?}: {stdout}");
    }
    ensure!(Run::as_root(&host, "check --help")?.status == Some(OK), "asking for help is no bad usage");
    Ok(())
}
