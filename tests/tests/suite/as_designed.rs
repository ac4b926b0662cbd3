//! Clusters that work as designed while they change. None may raise an alarm.

use std::{thread, time::Duration};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab, Options,
    client::Sees,
    cluster::{
        Mode,
        objects::{Pod, Service},
        proxy::Settings,
    },
    network::plan::{CONTROL_PLANE, Node},
    scenario::pattern,
    wait,
    watch::{Output, RECORDING, Watch},
};
use rustix::process::Signal;
use serde_json::json;

use crate::{ports::Run, support::*};

tests![
    kube_proxy_holds_changes_back,
    other_proxies_ports_are_not_critical,
    an_external_name_is_refused_with_what_to_watch,
    the_nodes_address_moves_and_returns,
    a_broken_watch_resumes_without_listing,
    a_pod_is_deleted_just_after_it_refused,
];

fn kube_proxy_holds_changes_back() -> Result<()> {
    let mut options = Options::new(Mode::IptablesNft, &[]);
    let args = ["--iptables-min-sync-period=5m", "--iptables-sync-period=10m"].map(String::from).into();
    options.kube_proxy.insert(Node::Master1, Settings { args, ..Settings::default() });
    let mut lab = Lab::with(&options)?;
    // If it may still sync once without waiting, this change uses that up.
    lab.apply_service(Service { name: "first".into(), node_port: 0, cluster_ip: 19, ..Service::default() })?;
    thread::sleep(Duration::from_secs(2));
    let early = Watch::start(lab.master1(), &["--port", "30465", "--port", "30500", "--write", RECORDING])?;
    lab.apply_pod(Pod { app: "retired".into(), ..Pod::default() })?;
    lab.apply_service(Service { name: "new".into(), node_port: 30500, cluster_ip: 20, ..Service::default() })?;
    // Well past the usual period.
    thread::sleep(Duration::from_secs(4));
    // This one never sees the changes happen.
    let late = Watch::start(lab.master1(), &["--port", "30465", "--port", "30500"])?;
    lab.visit_dashboard()?;
    lab.connect(Node::Master1.port(30500), &Sees::Refused)?;
    let expected = json!([answered(), {"outcome": "refused", "cause": null, "notes": [{"code": "sync-pending"}]}]);
    let is_calm = |output: &Output| {
        ensure!(output.records.iter().all(|record| record["cause"].is_null()), "there is a cause");
        let mut attempts = output.attempts();
        attempts.sort_by_key(|attempt| attempt["destination"]["port"].as_u64());
        pattern::require(&expected, &json!(attempts))
    };
    early.conclude(is_calm)?.require_same_replay(lab.master1())?;
    late.conclude(is_calm)?;
    Run::as_root(lab.master1(), "check --output json")?.require(0, json!([{"port": 30500, "status": "ok"}]))?;

    // A kube-proxy that has stopped will never be in time.
    lab.freeze(Node::Master1)?;
    let missing = json!([{"port": 30500, "cause": {"code": "rules-missing"}}]);
    Run::as_root(lab.master1(), "check --output json --port 30500")?.require(2, missing).map(drop)
}

fn other_proxies_ports_are_not_critical() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let labelled = Service { name: "edge".into(), node_port: 30500, cluster_ip: 20, ..Service::default() };
    lab.apply_service(Service { proxy_name: Some("edge-proxy".into()), ..labelled })?;
    lab.sync()?;
    let checked =
        Run::as_root(lab.master1(), "check --output json")?.require(0, json!([{"port": 30500, "status": "ok"}]))?;
    let listed = Run::as_root(lab.master1(), "ports 30500")?;
    let explained = Run::as_root(lab.master1(), "explain --port 30500")?;
    for said in [checked.stdout, listed.stdout, explained.stdout] {
        ensure!(said.contains("edge-proxy") && !said.to_lowercase().contains("restart"), "{said}");
    }

    // A proxy that kptrace has never heard of, which translates with rules of its own.
    lab.freeze(Node::Master1)?;
    lab.master1().sh("nft flush ruleset
         for chain in PREROUTING OUTPUT; do
           iptables -t nat -A $chain -p tcp --dport 30465 -j DNAT --to-destination 10.32.2.2:8443
           ip6tables -t nat -A $chain -p tcp --dport 30465 -j DNAT --to-destination [fd00:32:2::2]:8443
         done")?;
    let checked = Run::as_root(lab.master1(), "check --port 30465")?.stdout;
    ensure!(!checked.contains("CRITICAL") && !checked.to_lowercase().contains("restart"), "{checked}");
    Ok(())
}

fn an_external_name_is_refused_with_what_to_watch() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    lab.master1().sh("kubectl create service externalname db --external-name db.example.org
         kubectl label service db kptrace-lab=true")?;
    let said = Run::as_root(lab.master1(), "watch --service default/db")?.require(1, json!([]))?.stderr;
    ensure!(["ExternalName", "db.example.org", "--to"].iter().all(|word| said.contains(word)), "{said}");
    Ok(())
}

fn the_nodes_address_moves_and_returns() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    // The API server stays in reach from another address of the subnet.
    lab.master1().sh("echo 1 > /proc/sys/net/ipv4/conf/eth0/promote_secondaries
         ip address add 192.168.50.21/24 dev eth0
         ip address delete 192.168.50.11/24 dev eth0
         ip address delete fd00:50::11/64 dev eth0")?;
    let mut watch = Watch::start(lab.master1(), &PORT)?;
    watch.wait_until(|output| require_one_warning(output, "another cluster's"))?;
    lab.master1().sh("ip address add 192.168.50.11/24 dev eth0; ip address delete 192.168.50.21/24 dev eth0")?;
    await_status(&mut watch, "api-back")?;
    let visit = lab.visit_dashboard()?;
    let expected = json!({"cause": null, "service": {"source": "api"}});
    let output = watch.conclude(|output| require_attempts(output, &[visit.source_port], &expected))?;
    ensure!(!json!(output.attempts()).to_string().contains("wrong-cluster"), "it is still the wrong cluster");
    Ok(())
}

fn a_broken_watch_resumes_without_listing() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    lab.freeze(Node::Master1)?;
    let mut watch = Watch::start(lab.master1(), &["--service", "kube-system/kubernetes-dashboard"])?;
    let listings = |lab: &Lab| {
        lab.node(Node::Master2).sh(
            r#"kubectl get --raw /metrics | grep '^apiserver_request_total.*resource="endpointslices".*verb="LIST"'"#,
        )
    };
    let before = listings(&lab)?;
    let cut = format!("OUTPUT -d {} -p tcp -j REJECT --reject-with tcp-reset", CONTROL_PLANE.v4);
    lab.master1().sh(&format!("iptables -I {cut}"))?;
    // The change makes the server send, and the reset of the acknowledgement ends the connection.
    lab.apply_pod(Pod { name: "late".into(), node: Node::Master1, ..Pod::default() })?;
    await_status(&mut watch, "api-lost")?;
    lab.apply_pod(Pod { name: "later".into(), node: Node::Master1, ..Pod::default() })?;
    lab.master1().sh(&format!("iptables -D {cut}"))?;
    await_status(&mut watch, "api-back")?;
    wait::until("the new pod to be selected", || {
        lab.master1().sh("lab connect 10.32.1.3:8443")?;
        Ok(watch.output()?.attempts().iter().any(|attempt| attempt["pod"]["name"] == "later").then_some(()))
    })?;
    let after = listings(&lab)?;
    ensure!(after == before, "it listed again:\n{before}{after}");
    watch.stop(Signal::TERM, |_| Ok(())).map(drop)
}

/// kptrace is held up meanwhile, as it may be on a busy node.
fn a_pod_is_deleted_just_after_it_refused() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    lab.apply_pod(Pod { ready: false, ..Pod::default() })?;
    let doomed = Pod { name: "doomed".into(), node: Node::Master1, serves: false, ..Pod::default() };
    lab.apply_pod(doomed.clone())?;
    lab.sync()?;
    let mut watch = Watch::start(lab.master1(), &PORT)?;
    // The first attempt shows that the Services are known.
    lab.connect(Node::Master1.node_port(), &Sees::Refused)?;
    watch.wait_until(|output| pattern::require(&json!({"pod": {"name": "doomed"}}), output.only_attempt()?))?;
    watch.process.signal(Signal::STOP)?;
    let port = lab.connect(Node::Master1.node_port(), &Sees::Refused)?.source_port;
    lab.apply_pod(Pod { app: "deleted".into(), ..doomed })?;
    lab.master1().sh("ip link delete veth2")?;
    lab.sync()?;
    watch.process.signal(Signal::CONT)?;
    let expected = json!({"outcome": "refused", "pod": {"name": "doomed"}, "cause": {"code": "target-port-closed"}});
    let output = watch.conclude(|output| {
        let attempts = output.attempts();
        pattern::require(&expected, attempts.iter().find(|it| it["client"]["port"] == port).context("no attempt")?)
    })?;
    ensure!(!json!(output.records).to_string().contains("beyond this node"), "another machine was blamed");
    Ok(())
}
