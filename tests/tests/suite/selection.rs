//! Which connections a watch reports.

use std::{fs, net::SocketAddr};

use anyhow::{Result, ensure};
use kptrace_lab::{
    Lab, Options,
    client::{Dial, Sees},
    cluster::{
        Mode,
        objects::{Pod, Service},
    },
    network::plan::{DASHBOARD, NODE_PORT, Node},
    server::Server,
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
    no_selection_shows_only_failures_of_what_other_nodes_forward,
    what_works_or_fails_beside_the_node_is_left_out,
    route_lookups_are_probed_only_while_a_route_is_missing,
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
        Dial { to: probe.to, source_port, udp: None }.expect(lab.network.host(probe.from)?, &probe.sees)?;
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

fn no_selection_shows_only_failures_of_what_other_nodes_forward() -> Result<()> {
    let mut lab = Lab::with(&Options::new(Mode::IptablesNft, &[Node::Master1, Node::Master2]))?;
    lab.apply_pod(Pod { name: "near".into(), app: "near".into(), node: Node::Master1, ..Pod::default() })?;
    lab.apply_service(Service { app: "near".into(), ..Service::default() })?;
    lab.sync()?;
    // The node's own connection to its pod, as a kubelet's, has come through no NodePort.
    lab.master1().sh("iptables -I OUTPUT -d 10.32.1.2 -p tcp -j REJECT")?;
    let from_node = Probe { from: "master1", to: ([10, 32, 1, 2], 8443).into(), sees: Sees::Refused };
    let near = |to| Probe { from: "client", to, sees: Sees::greeting("near") };
    check(&lab, &[], &[near(Node::Master2.node_port()), from_node], &[near(ipv4())])
}

fn what_works_or_fails_beside_the_node_is_left_out() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    lab.apply_pod(Pod { name: "caller".into(), app: "caller".into(), node: Node::Master1, ..Pod::default() })?;
    lab.sync()?;
    let caller = lab.network.host("caller")?.clone();
    lab.serve(&caller, &Server::on_port("sidecar", 15001))?;
    caller.sh("iptables -t nat -A OUTPUT -d 10.96.0.10 -p tcp -j REDIRECT --to-ports 15001")?;
    lab.network.host("master3")?.sh("iptables -I OUTPUT -p tcp --dport 30465 -j REJECT; ip route del default")?;
    // A SYN-ACK that crosses master1 alone, and may.
    lab.client().ip("route add 10.32.2.0/24 via 192.168.50.12")?;
    lab.network.host("master2")?.ip("route add 192.168.50.100/32 via 192.168.50.11")?;
    lab.master1().sh("iptables -I FORWARD -p tcp --sport 8443 -j ACCEPT; ip route del default")?;
    let cluster_ip = ([10, 96, 0, 10], 443).into();
    let ignored = [
        Probe { from: "caller", to: cluster_ip, sees: Sees::greeting("sidecar") },
        Probe { from: "caller", to: ([127, 0, 0, 1], 443).into(), sees: Sees::Refused },
        Probe { from: "master3", to: ipv4(), sees: Sees::Refused },
        Probe { from: "master3", to: cluster_ip, sees: Sees::Unreachable },
        dashboard("client", ([10, 32, 2, 2], 8443).into()),
    ];
    check(&lab, &["--port", "443,8443,30465"], &ignored, &[dashboard("client", ipv6())])
}

fn route_lookups_are_probed_only_while_a_route_is_missing() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let watch = Watch::start(lab.master1(), &["--service", "kube-system/kubernetes-dashboard"])?;
    let is_attached = || -> Result<bool> {
        let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", watch.process.pid()))?;
        let mut texts = descriptors.flatten().flat_map(|entry| fs::read_to_string(entry.path()));
        Ok(texts.any(|text| text.contains("fib_table_lookup")))
    };
    ensure!(!is_attached()?, "a healthy node's route lookups are probed");
    lab.master1().ip("route del default")?;
    wait::until("the probe", || Ok(is_attached()?.then_some(())))?;
    lab.master1().ip("route add default via 192.168.50.1")?;
    wait::until("the probe's removal", || Ok((!is_attached()?).then_some(())))
}
