//! `ports`, `check`, `explain` and `watch` with kube-proxy in IPVS mode. One lab serves all four,
//! since it runs in a virtual machine, where kube-proxy is slow to start.

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab,
    client::Sees,
    cluster::{Mode, objects::Service},
    established,
    network::plan::Node,
    scenario::pattern::{self, require_words},
    wait,
    watch::Watch,
};
use serde_json::{Value, json};

use crate::{
    established::{Rig, late},
    ports::Run,
    support::*,
};

tests![every_command_reads_the_virtual_services, attempts_are_joined_across_nodes, a_lost_entry_resets_a_connection];

const VIRTUAL_SERVICE: &str = "-t 192.168.50.11:30465";
const SERVER: &str = "-r 10.32.2.2:8443 -m";
const CRITICAL: i32 = 2;

fn attempts_are_joined_across_nodes() -> Result<()> {
    kptrace_lab::joins::are_whole_and_counted_once(Mode::Ipvs)
}

fn a_lost_entry_resets_a_connection() -> Result<()> {
    let rig = Rig::new(Mode::Ipvs, Node::Master2)?;
    rig.lab.master1().sh("ipvsadm --set 2 0 0")?;
    let watch = rig.watch()?;
    let ends = rig.connect()?;
    wait::until("the entry to time out", || {
        Ok((!rig.lab.master1().sh("ipvsadm -Lnc")?.contains(":30500")).then_some(()))
    })?;
    established::send(&ends.client, 10)?;
    let output = rig.conclude(watch, &[(ends.client_port()?, late("conntrack-lost", "request"))])?;
    require_words(&pattern::text(&json!(output.attempts())), &["IPVS no longer has"])
}

fn every_command_reads_the_virtual_services() -> Result<()> {
    let mut lab = Lab::start(Mode::Ipvs)?;
    lab.apply_service(Service {
        name: "edge".into(),
        node_port: 30021,
        cluster_ip: 21,
        local: true,
        ..Service::default()
    })?;
    lab.sync()?;
    lab.freeze(Node::Master1)?;
    let node = lab.master1();
    let run = |command: &str, status, line: Value| {
        Run::as_root(node, &format!("{command} --output json"))?
            .require(status, json!([line]))
            .context(command.to_owned())
    };
    let explain = |line| run("explain --port 30465", 0, line);
    let chosen = json!({"virtual_service": {"port": 30465}, "scheduler": "rr", "server": {"ip": "10.32.2.2"}});
    let healthy = json!({"handled_by": "dnat", "ipvs": chosen, "rule": null, "cause": null, "doubt": null});

    let mut watch = Watch::start(node, &PORT)?;
    let visit = lab.visit_dashboard()?;
    watch.wait_until(|output| require_attempts(output, &[visit.source_port], &healthy))?;
    explain(healthy)?;
    let served = json!([{"family": "ipv4", "handling": "translated"}, {"family": "ipv6", "handling": "translated"}]);
    run("ports 30465", 0, json!({"service": {"name": "kubernetes-dashboard"}, "serving": served}))?;
    let unnamed = json!({"kind": "node-port", "service": null, "endpoints": [{"ip": "10.32.2.2", "port": 8443}]});
    ensure!(run("ports 30465 --no-api", 0, unnamed)?.stdout.contains("IPVS"), "ports does not name IPVS");

    run("ports 30021", 0, json!({"serving": [{"handling": "no-local-endpoints"}]}))?;
    run("explain --port 30021", 0, json!({"cause": {"code": "no-local-endpoints"}}))?;

    node.sh(&format!("ipvsadm -e {VIRTUAL_SERVICE} {SERVER} -w 0"))?;
    let refused = json!({"outcome": "refused", "cause": {"code": "no-endpoints"}, "rule": null});
    let connection = lab.connect(Node::Master1.node_port(), &Sees::Refused)?;
    watch.conclude(|output| {
        let attempts = output.attempts();
        let last = attempts.iter().find(|attempt| attempt["client"]["port"] == connection.source_port);
        kptrace_lab::scenario::pattern::require(&refused, last.context("the refusal is not reported")?)
    })?;
    ensure!(explain(refused)?.stdout.contains("weight 0"), "explain does not name the weight");
    node.sh(&format!("ipvsadm -e {VIRTUAL_SERVICE} {SERVER} -w 1"))?;
    run("check --port 30465", 0, json!({"port": 30465, "status": "ok"}))?;

    // The SYN never meets FORWARD, and the node's own connections work, but the reply to others is dropped.
    node.sh("iptables -P FORWARD DROP; iptables -F FORWARD")?;
    let dropped = json!({"code": "firewall-drop", "direction": "reply", "hook": "FORWARD"});
    run("check --port 30465", CRITICAL, json!({"cause": dropped, "paths": [{"local": {"status": "ok"}}]}))?;
    node.sh("iptables -P FORWARD ACCEPT; sysctl net.ipv4.ip_forward=0")?;
    explain(json!({"cause": {"code": "forwarding-disabled", "direction": "reply"}}))?;

    node.sh(&format!("ipvsadm -D {VIRTUAL_SERVICE}"))?;
    explain(json!({"cause": {"code": "address-not-served"}}))?;
    node.sh("ipvsadm -C")?;
    run("ports 30465", 0, json!({"notes": [{"code": "rules-missing"}]})).map(drop)
}
