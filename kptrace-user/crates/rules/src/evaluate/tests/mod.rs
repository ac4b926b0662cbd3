//! What the evaluator's tests share: a node with kube-proxy, Docker and ufw, and a SYN to it.

mod attribution;
mod native;
mod near_misses;
mod properties;
mod traversals;
mod vendors;

use model::{
    facts::hook_query::Fate,
    net::{Address, Family},
};

use super::{attribute::Observed, *};
use crate::Ruleset;

const NODE: &str = include_str!("node.rules");
/// NodePorts: with three endpoints, and with one under traffic policy Local.
const WEB: u16 = 31000;
const LOCAL: u16 = 31001;

fn parse(text: &str) -> Ruleset {
    crate::parse(text).unwrap()
}

/// The node, with `rules` put before the first rule of the chain that the first of them names.
fn node_with(rules: &str) -> Ruleset {
    let start: String = rules.split_inclusive(' ').take(2).collect();
    assert!(NODE.contains(&start));
    parse(&NODE.replacen(&start, &format!("{rules}\n{start}"), 1))
}

fn node_without(text: &str) -> Ruleset {
    parse(&NODE.lines().filter(|line| !line.contains(text)).collect::<Vec<_>>().join("\n"))
}

fn address(text: &str) -> Address {
    text.parse::<std::net::SocketAddr>().unwrap().into()
}

/// From outside, to some address of the node.
fn syn(port: u16) -> Packet {
    let client = End::new(address("203.0.113.9:50000"), Some(AddressType::Remote));
    let node = End { ip: Ip::Routable, port: Some(port), address_type: Some(AddressType::Local) };
    Packet::arriving(Family::Ipv4, Kind::Syn, client, node, Device::Named("eth0".into()))
}

fn travel(dump: &Ruleset, packet: Packet) -> Vec<Branch<'_>> {
    traverse(dump, packet, |_| Route::Forward(Device::Named("cni0".into()), Truth::Yes))
}

/// Each branch's outcome and decider, such as "Dropped filter/FORWARD/2".
fn endings(branches: &[Branch]) -> Vec<String> {
    let ending = |branch: &Branch| match branch.decider() {
        Some(step) => format!("{:?} {}", branch.outcome, place(step.rule)),
        None => format!("{:?}", branch.outcome),
    };
    branches.iter().map(ending).collect()
}

fn place(rule: RuleRef) -> String {
    format!("{rule:?}")
}
