//! `check --protocol udp`, `why --dns` and a real resolver, against a real CoreDNS.

use std::fs;

use anyhow::{Result, ensure};
use kptrace_lab::{
    Lab,
    cluster::objects::{Pod, Service},
    dns::{self, Dns, DnsServer},
    network::plan::Node,
    scenario::pattern::{self, require_words},
    udp::Behaviour,
    watch::{self, Watch},
};
use serde_json::json;

use crate::{ports::Run, support::*, udp::lab_with};

tests![
    a_real_resolver_gets_no_cause_and_its_servfail_is_the_servers,
    check_asks_dns_and_judges_other_ports_by_rules,
    why_tests_a_pods_resolver
];

const NAME: &str = "kubernetes-dashboard.kube-system";

/// The pod front, whose resolver asks CoreDNS through the Service.
fn cluster() -> Result<Lab> {
    let mut lab =
        lab_with(Dns { node: Node::Master1, server: DnsServer::Coredns, ..Dns::default() }, &[Node::Master1])?;
    lab.apply_pod(Pod { name: "front".into(), app: "front".into(), node: Node::Master1, ..Pod::default() })?;
    let front = lab.network.host("front")?;
    let search = "search kube-system.svc.cluster.local svc.cluster.local\noptions ndots:5";
    fs::write(front.file("resolv.conf"), format!("nameserver {}\n{search}\n", dns::CLUSTER_IP.ip()))?;
    front.sh("mount --bind ~/resolv.conf /etc/resolv.conf")?;
    Ok(lab)
}

/// glibc asks for A and AAAA at once, from one socket.
fn a_real_resolver_gets_no_cause_and_its_servfail_is_the_servers() -> Result<()> {
    let lab = cluster()?;
    let (front, all) = (lab.network.host("front")?, Watch::start(lab.master1(), &["--service", dns::SERVICE])?);
    let mut failures = watch::spawn(lab.master1(), "text", &["--service", dns::SERVICE, "--failures"])?;
    require_words(&front.sh(&format!("getent ahosts {NAME}.svc.cluster.local."))?, &["10.96.0.10"])?;
    front.sh("! RES_OPTIONS=attempts:1 getent ahosts name.broken.test.")?;
    all.conclude(|output| {
        let flows = output.attempts();
        ensure!(flows.len() == 2, "two lookups gave {} flows", flows.len());
        flows.iter().try_for_each(|flow| pattern::require(&answered(), flow))?;
        pattern::require(&json!({"udp": {"dns_response": "NOERROR"}, "notes": []}), flows[0])?;
        pattern::require(&json!({"udp": {"dns_response": "SERVFAIL"}, "notes": [{"code": "dns-error"}]}), flows[1])
    })?;
    let said = watch::conclude_text(&mut failures, "SERVFAIL")?;
    ensure!(!said.contains("ANSWERED") && !said.contains("broken"), "{said}");
    require_words(&said, &["DNS-ERROR", "10.96.0.53:53/udp", "no fault of the network"])
}

fn check_asks_dns_and_judges_other_ports_by_rules() -> Result<()> {
    let mut lab = cluster()?;
    let statsd = Service {
        name: "statsd".into(),
        protocol: "UDP".into(),
        node_port: 30125,
        cluster_ip: 25,
        ..Service::default()
    };
    lab.apply_service(statsd)?;
    lab.sync()?;
    let check = |lab: &Lab, args: &str, status, lines| {
        Run::as_root(lab.master1(), &format!("check --output json --timeout 3s {args}"))?
            .require(status, lines)
            .map(drop)
    };
    let asked = json!({"port": 30053, "protocol": "udp", "status": "ok", "paths": [{"is_traced": true, "pod": {"name": "dns"}}]});
    check(&lab, "--protocol udp", 0, json!([asked, {"port": 30125, "status": "ok", "paths": []}]))?;
    check(&lab, "--port 30053", 3, json!([{"status": "unknown"}]))?;

    Dns { name: "mute".into(), node: Node::Master1, server: DnsServer::Lab(Behaviour::Silent), ..Dns::default() }
        .apply(&mut lab)?;
    lab.sync()?;
    lab.freeze(Node::Master1)?;
    lab.master1().sh("iptables -I FORWARD -p udp --dport 8443 -j DROP")?;
    let failing = |port: u16, code: &str| json!({"port": port, "status": "critical", "cause": {"code": code}});
    check(&lab, "--protocol udp", 2, json!([failing(30053, "server-silent"), failing(30125, "firewall-drop")]))?;
    check(&lab, "--protocol tcp", 0, json!([{"port": 30465, "status": "ok"}]))
}

fn why_tests_a_pods_resolver() -> Result<()> {
    let mut lab = cluster()?;
    let why = |lab: &Lab, target: &str, status| {
        let mut process = lab.master1().spawn(watch::kptrace()?.args([
            "why",
            "-n",
            "kube-system",
            "-t",
            "2s",
            "pod/front",
            target,
        ]))?;
        ensure!(process.wait()?.code() == Some(status), "`{target}` should exit {status}\n{}", process.log());
        anyhow::Ok(process.stdout_text())
    };
    require_words(&why(&lab, "--dns", 0)?, &["OK pod front reaches its DNS", "pod dns on master1"])?;
    lab.freeze(Node::Master1)?;
    lab.master1().sh("iptables -I FORWARD -p udp --dport 53 -j DROP")?;
    require_words(&why(&lab, "--dns", 2)?, &["pod front cannot reach its DNS", "At fault master1 (firewall-drop)"])?;
    require_words(
        &why(&lab, &format!("{NAME}:443"), 2)?,
        &[&format!("{NAME} does not resolve"), "At fault master1 (firewall-drop)"],
    )
}
