//! Which connections a watch reports.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use kptrace_lab::{
    Lab,
    client::{Dial, Sees},
    cluster::{Mode, objects::Service},
    network::plan::{DASHBOARD, NODE_PORT, Node},
    wait,
    watch::Watch,
};
use serde_json::json;

use crate::support::*;

tests![
    ports_and_ranges,
    port_is_the_one_that_the_client_asked_for,
    from,
    not_from,
    to,
    service,
    no_selection_follows_new_services,
    no_selection_without_api_takes_the_default_range,
];

/// A connection from a host to an address, where the dashboard answers or nothing listens.
struct Probe {
    from: &'static str,
    to: SocketAddr,
    sees: Sees,
}

fn dashboard(from: &'static str, to: SocketAddr) -> Probe {
    Probe { from, to, sees: Sees::greeting(DASHBOARD) }
}

fn closed(port: u16) -> Probe {
    Probe { from: "client", to: Node::Master1.port(port), sees: Sees::Refused }
}

fn ipv4() -> SocketAddr {
    Node::Master1.node_port()
}

fn ipv6() -> SocketAddr {
    (Node::Master1.addresses().v6, NODE_PORT).into()
}

/// The ignored connections go first, so they would have been reported by the time the others are.
fn check(lab: &Lab, args: &[&str], ignored: &[Probe], selected: &[Probe]) -> Result<()> {
    let watch = Watch::start(lab.master1(), args)?;
    let mut ports = Vec::new();
    for (probe, source_port) in ignored.iter().chain(selected).zip(20000..) {
        Dial { to: probe.to, source_port }.expect(lab.network.host(probe.from)?, &probe.sees)?;
        ports.push(source_port);
    }
    watch.conclude(|output| require_attempts(output, &ports[ignored.len()..], &json!({}))).map(drop)
}

fn ports_and_ranges() -> Result<()> {
    check(
        &Lab::start(Mode::IptablesNft)?,
        &["--port", "31000-31002", "--port", "30465"],
        &[closed(30999), closed(31003), closed(30464)],
        &[closed(31000), closed(31002), dashboard("client", ipv4()), dashboard("client", ipv6())],
    )
}

fn port_is_the_one_that_the_client_asked_for() -> Result<()> {
    check(&Lab::start(Mode::IptablesNft)?, &["--port", "8443"], &[dashboard("client", ipv4())], &[closed(8443)])
}

fn from() -> Result<()> {
    check(
        &Lab::start(Mode::IptablesNft)?,
        &with_port(&["--from", "192.168.50.96/28"]),
        &[dashboard("master3", ipv4()), dashboard("client", ipv6())],
        &[dashboard("client", ipv4())],
    )
}

fn not_from() -> Result<()> {
    check(
        &Lab::start(Mode::IptablesNft)?,
        &with_port(&["--not-from", "192.168.50.96/28", "--not-from", "fd00:50::13/128"]),
        &[dashboard("client", ipv4()), dashboard("master3", ipv6())],
        &[dashboard("master3", ipv4()), dashboard("client", ipv6())],
    )
}

fn to() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    lab.master1().ip("address add 192.168.50.21/24 dev eth0")?;
    check(
        &lab,
        &with_port(&["--to", "192.168.50.21/32"]),
        &[dashboard("client", ipv4()), dashboard("client", ipv6())],
        &[dashboard("client", ([192, 168, 50, 21], NODE_PORT).into())],
    )
}

fn service() -> Result<()> {
    let mut lab = Lab::start(Mode::Nftables)?;
    lab.apply_service(Service { name: "other".into(), node_port: 30500, cluster_ip: 20, ..Service::default() })?;
    lab.sync()?;
    let cluster_ip = |octet| SocketAddr::from(([10, 96, 0, octet], 443));
    check(
        &lab,
        &["--service", "kube-system/kubernetes-dashboard"],
        &[dashboard("client", Node::Master1.port(30500)), dashboard("master1", cluster_ip(20)), closed(443)],
        &[dashboard("client", ipv4()), dashboard("client", ipv6()), dashboard("master1", cluster_ip(10))],
    )
}

fn no_selection_follows_new_services() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let watch = Watch::start(lab.master1(), &[] as &[&str])?;
    lab.connect(Node::Master1.port(22), &Sees::Refused)?;
    let first = lab.visit_dashboard()?.source_port;
    lab.apply_service(Service { name: "late".into(), node_port: 30500, cluster_ip: 20, ..Service::default() })?;
    lab.sync()?;
    // kptrace hears of the Service at about the time that kube-proxy does, and says nothing of it.
    wait::until("an attempt for the new Service", || {
        lab.connect(Node::Master1.port(30500), &Sees::greeting(DASHBOARD))?;
        Ok(watch.output()?.attempts().iter().any(|attempt| attempt["service"]["name"] == "late").then_some(()))
    })?;
    let output = watch.conclude(|output| {
        let attempts = output.attempts();
        ensure!(attempts.iter().any(|attempt| attempt["client"]["port"] == first), "the dashboard was not selected");
        ensure!(attempts.iter().all(|attempt| attempt["destination"]["port"] != 22), "port 22 is no NodePort");
        ensure!(attempts.iter().all(|attempt| attempt["cause"].is_null()), "healthy traffic has a cause");
        Ok(())
    });
    output.map(drop)
}

fn no_selection_without_api_takes_the_default_range() -> Result<()> {
    check(
        &Lab::start(Mode::IptablesNft)?,
        &["--no-api"],
        &[closed(29999), closed(32768)],
        &[closed(30000), closed(32767), dashboard("client", ipv4())],
    )
}
