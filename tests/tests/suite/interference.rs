//! What else happens on a node must neither confuse kptrace nor raise a false alarm.

use std::net::SocketAddr;

use anyhow::Result;
use etherparse::PacketBuilder;
use kptrace_lab::{
    Lab,
    client::Sees,
    cluster::{Mode, objects::Service},
    network::plan::{CLIENT, NODE_PORT, Node},
    wait,
    watch::Watch,
};
use serde_json::json;
use socket2::{Domain, Protocol, Socket, Type};

use crate::support::*;

tests![
    two_kptraces_both_see_healthy_traffic,
    two_kptraces_both_name_the_rule,
    iptables_rules_churn,
    nftables_rules_churn,
    scanner_reuses_one_sequence_number,
    a_tool_that_hangs_is_given_up,
];

fn two_kptraces_both_see_healthy_traffic() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let (first, second) = (Watch::start(lab.master1(), &PORT)?, Watch::start(lab.master1(), &PORT)?);
    let mut visits = vec![lab.visit_dashboard()?];
    first.conclude(|output| require_attempts(output, &ports(&visits), &answered()))?;
    // The second must not have depended on anything of the first's.
    visits.push(lab.visit_dashboard()?);
    let expected = json!({"outcome": "answered", "cause": null, "rule": {"table": "nat"}});
    second.conclude(|output| require_attempts(output, &ports(&visits), &expected)).map(drop)
}

fn two_kptraces_both_name_the_rule() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    silence_master1(&mut lab)?;
    let watches = [Watch::start(lab.master1(), &TRACED_PORT)?, Watch::start(lab.master1(), &TRACED_PORT)?];
    let port = lab.connect(Node::Master1.node_port(), &Sees::Timeout)?.source_port;
    for watch in watches {
        watch.conclude(|output| {
            require_setup(output, &json!({"hooks": true, "rule_trace": true}))?;
            require_attempts(output, &[port], &dropped_by_policy())
        })?;
    }
    Ok(())
}

fn iptables_rules_churn() -> Result<()> {
    rules_churn(Mode::IptablesNft)
}

fn nftables_rules_churn() -> Result<()> {
    rules_churn(Mode::Nftables)
}

/// kube-proxy rewrites its chains, and a firewall shifts FORWARD's rules, between connections.
fn rules_churn(mode: Mode) -> Result<()> {
    let mut lab = Lab::start(mode)?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    let mut visits = Vec::new();
    for round in 0..10 {
        let (name, node_port) = (format!("churn-{round}"), 31000 + u16::from(round));
        // Not waiting for kube-proxy lets its writes overlap the connections.
        lab.apply_service(Service { name, node_port, cluster_ip: 100 + round, ..Service::default() })?;
        visits.push(lab.visit_dashboard()?);
        lab.master1().sh(&format!("iptables -I FORWARD -s 198.51.100.{round} -j DROP"))?;
        visits.push(lab.visit_dashboard()?);
    }
    let expected = json!({"outcome": "answered", "cause": null, "service": {"name": "kubernetes-dashboard"}});
    watch.conclude(|output| require_attempts(output, &ports(&visits), &expected)).map(drop)
}

fn scanner_reuses_one_sequence_number() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    let target = Node::Master1.addresses().v4;
    let sources: Vec<u16> = (20000..20016).collect();
    // IPPROTO_RAW takes whole IP packets.
    let raw = lab.client().in_network(|| Ok(Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::from(255)))?))?;
    for &source in &sources {
        let ip = PacketBuilder::ipv4(CLIENT.v4.octets(), target.octets(), 64);
        let mut syn = Vec::new();
        ip.tcp(source, NODE_PORT, 0x1234_5678, 1024).syn().write(&mut syn, &[])?;
        raw.send_to(&syn, &SocketAddr::from((target, 0)).into())?;
    }
    let expected = json!({"outcome": "answered", "cause": null, "syns": 1, "dnat": {"port": 8443}});
    watch.conclude(|output| require_attempts(output, &sources, &expected)).map(drop)
}

fn a_tool_that_hangs_is_given_up() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    silence_master1(&mut lab)?;
    let node = lab.master1();
    node.sh("printf '#!/bin/sh\\nsleep 600\\n' > ~/bin/iptables-nft; chmod +x ~/bin/iptables-nft")?;
    let mut watch = Watch::start(node, &PORT)?;
    let port = lab.connect(Node::Master1.node_port(), &Sees::Timeout)?.source_port;
    let whole =
        json!({"cause": {"code": "firewall-drop", "certainty": "observed"}, "rule": {"text": "-P FORWARD DROP"}});
    watch.wait_until(|output| require_attempts(output, &[port], &whole))?;
    let running = || node.sh("ps -e -o stat= -o comm= | grep -v ^Z | grep sleep || true");
    wait::until("the tool to be killed", || Ok(running()?.is_empty().then_some(())))?;
    watch.conclude(|output| require_attempts(output, &[port], &whole)).map(drop)
}
