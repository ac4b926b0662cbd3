//! The SYN of an outside client, and the ways that it can take.

use std::net::IpAddr;

use model::{
    facts::{
        ipvs::Balancing,
        rules::{Backend, ProxyEntry, ProxyRules, Treatment},
    },
    net::{Address, Mark},
};
use rules::{
    Truth,
    evaluate::{AddressType, Branch, Device, Effect, End, Ip, Kind, Packet, Route, Step, traverse},
    owner::kube_proxy,
};

use super::{
    Outside, Syn,
    answers::with_facts,
    node::{Node, Way, unspecified},
    ruleset::NodeRules,
};
use crate::diagnose::{forwarding_switch, routing};

/// How the names of devices start by which no outside client comes in.
const INNER_DEVICES: [&str; 13] =
    ["lo", "docker", "br-", "virbr", "cni", "flannel", "cali", "veth", "weave", "tunl", "vxlan", "kube-", "cilium"];
/// The first few of those never lead to a pod either.
const PODLESS_DEVICES: &[&str] = INNER_DEVICES.split_at(4).0;

/// What is taken for granted about one SYN and the node that it comes to.
pub struct Assumptions<'a> {
    pub outside: &'a Outside,
    pub syn: Syn,
    pub rules: &'a NodeRules,
    pub node: Option<&'a Node>,
    /// As it arrives.
    pub packet: Packet,
    /// What kube-proxy's rules mean to do with it.
    pub entry: Option<(&'a ProxyRules, &'a ProxyEntry)>,
    /// What IPVS has for it, on a live node.
    pub balancing: Balancing,
    pub is_forwarding_off: bool,
}

impl<'a> Assumptions<'a> {
    /// `None` if the node has no address of that family.
    pub fn new(syn: Syn, rules: &'a NodeRules, outside: &'a Outside) -> Option<Self> {
        let node = outside.node.as_ref();
        let main_address = |served| with_facts(outside, |facts| node?.main_address(facts, syn.family, served));
        let entries = rules.proxies.iter().flat_map(|proxy| proxy.entries.iter().map(move |entry| (&**proxy, entry)));
        let is_foreign = |to| node.is_some_and(|node| node.link_with(to).is_none());
        let entry = entries
            .filter(|(_, entry)| entry.port == syn.port)
            .filter(|(_, entry)| entry.ip.map_or(!syn.to.is_some_and(is_foreign), |ip| Some(ip) == syn.to))
            .min_by_key(|(proxy, entry)| {
                (entry.ip.is_none(), proxy.hooked.is_empty(), entry.treatment == Treatment::Translate)
            });
        let served = entry.and_then(|(proxy, _)| proxy.node_port_addresses.as_deref());
        let to = match (syn.to, node) {
            (None, Some(_)) => Some(main_address(served)?),
            // In nftables mode the rules list the addresses that have NodePorts.
            (None, None) if entry.is_some_and(|(proxy, _)| proxy.backend == Backend::Nftables) => {
                served.and_then(|served| Some(served.first()?.addr()))
            }
            (to, _) => to,
        };
        let by_source = |node: &'a Node| with_facts(outside, |facts| node.inner_link_toward(facts, syn.from?));
        let link = node.and_then(|node| {
            by_source(node).or_else(|| node.link_with(to?)).or_else(|| node.link_with(main_address(None)?))
        });
        let is_cluster_ip = |ip| {
            with_facts(outside, |facts| {
                let listed = [facts.ports_at(ip), facts.proxy_ports(Address { ip, port: syn.port })];
                listed.into_iter().filter_map(|ports| ports.known()).flatten().any(|port| !port.is_node_port)
            })
        };
        let is_local = match node {
            Some(_) => !to.is_some_and(is_foreign),
            None => entry.is_none_or(|(_, entry)| entry.ip.is_none()) && !to.is_some_and(is_cluster_ip),
        };
        let entry = entry.filter(|(_, entry)| is_local || entry.ip.is_some());
        let end = |ip: Option<IpAddr>, port, is_local| {
            let address_type = Some(if is_local { AddressType::Local } else { AddressType::Remote });
            End { ip: ip.map_or(Ip::Routable, Ip::Is), port, address_type }
        };
        let pods = || with_facts(outside, |facts| *facts.pod_network(syn.family).known()?);
        let (input, bridge_input) = match link {
            Some(link) => {
                (Device::Named(link.name.clone()), if link.is_kind("bridge") { Device::SOME } else { Device::Absent })
            }
            // A dump has no routes to tell a pod's device by.
            None if syn.from.is_some_and(|from| pods().is_some_and(|pods| pods.contains(&from))) => {
                (Device::unlike(PODLESS_DEVICES), Device::UNKNOWN)
            }
            None => (Device::unlike(&INNER_DEVICES), Device::Absent),
        };
        let (source, destination) = (end(syn.from, None, false), end(to, Some(syn.port), is_local));
        let mut packet = Packet {
            bridge_input,
            ..Packet::arriving(syn.family, Kind::request(outside.protocol), source, destination, input)
        };
        packet.has_reverse_path = Truth::Yes;
        let is_forwarding_off = with_facts(outside, |facts| {
            let is_off = |path: &String| facts.sysctl(path.clone()).known() == Some(&Some(0));
            link.is_some_and(|link| forwarding_switch(syn.family, &link.name, is_off).is_some())
        });
        let balancing = node.zip(to).map(|(node, ip)| {
            Balancing::of(outside.protocol, Address { ip, port: syn.port }, &node.virtual_services, &node.links)
        });
        Some(Self {
            outside,
            syn,
            rules,
            node,
            packet,
            entry,
            balancing: balancing.unwrap_or_default(),
            is_forwarding_off,
        })
    }

    /// One for each distinct end.
    pub fn branches(&self) -> Vec<Branch<'a>> {
        let mut distinct: Vec<Branch> = Vec::new();
        let branches = traverse(&self.rules.all, self.packet.clone(), |branch| self.route(branch));
        for mut branch in branches.into_iter().flat_map(|branch| self.through_ipvs(branch)) {
            if branch.assumptions.iter().any(|assumption| kube_proxy::makes_insider(assumption) == Some(true)) {
                continue;
            }
            branch.assumptions.retain(|assumption| kube_proxy::makes_insider(assumption).is_none());
            let end = |branch: &Branch<'a>| {
                let decider = branch.decider().filter(|step| !matches!(step.effect, Effect::Snat(_)));
                (branch.outcome, branch.hook, branch.packet.destination, decider.map(|step| step.rule))
            };
            match distinct.iter_mut().find(|other| end(other) == end(&branch)) {
                Some(twin) => twin.keep_common(&branch),
                None => distinct.push(branch),
            }
        }
        distinct
    }

    /// `None` without a live node, or an address to look up.
    pub fn way(&self, packet: &Packet) -> Option<Way<'a>> {
        self.way_with_mark(packet, packet.mark.exact().unwrap_or(Mark(0)))
    }

    pub fn way_with_mark(&self, packet: &Packet, mark: Mark) -> Option<Way<'a>> {
        let input = if let Device::Named(name) = &self.packet.input { name.as_str() } else { "" };
        let from = self.address(self.packet.source).ip;
        let (node, question) =
            (self.node?, routing::Question { from, to: packet.destination.ip.exact()?, mark, input });
        Some(with_facts(self.outside, |facts| node.way(facts, &question)))
    }

    fn route(&self, branch: &Branch) -> Route {
        let is_for_pod = translation(branch).is_none_or(|step| kube_proxy::is_service_rule(step.rule));
        let unknown = Device::unlike(if is_for_pod { PODLESS_DEVICES } else { &[] });
        match (self.way(&branch.packet), branch.packet.destination.ip.exact()) {
            (Some(Way::Local), _) => Route::Local,
            (Some(Way::Out(Some(link))), _) if !self.is_forwarding_off => {
                Route::Forward(Device::Named(link.name.clone()), link.is_kind("bridge").into())
            }
            (Some(Way::Out(None)), _) if !self.is_forwarding_off => Route::Forward(unknown, Truth::Undecided),
            (Some(_), _) => Route::Nowhere,
            (None, Some(ip)) if ip.is_loopback() || Some(ip) == self.syn.to && translation(branch).is_some() => {
                Route::Local
            }
            (None, Some(_)) => Route::Forward(unknown, Truth::Undecided),
            (None, None) if is_for_pod => Route::Forward(unknown, Truth::Undecided),
            (None, None) => Route::Unknown(unknown),
        }
    }

    pub fn is_translated(&self, branch: &Branch) -> bool {
        let (before, after) = (self.packet.destination, branch.packet.destination);
        translation(branch).is_some() || (before.ip, before.port) != (after.ip, after.port)
    }

    /// With the unspecified address and port 0 for what is not known.
    pub fn address(&self, end: End) -> Address {
        Address { ip: end.ip.exact().unwrap_or(unspecified(self.syn.family)), port: end.port.unwrap_or(0) }
    }
}

/// The rule that makes the DNAT.
pub fn translation<'b, 'd>(branch: &'b Branch<'d>) -> Option<&'b Step<'d>> {
    branch.steps.iter().find(|step| matches!(step.effect, Effect::Dnat(_)))
}
