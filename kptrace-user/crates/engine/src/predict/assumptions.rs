//! The SYN of an outside client, and the ways that it can take.

use std::net::IpAddr;

use model::{
    facts::{
        ipvs::Balancing,
        rules::{Backend, ProxyEntry, ProxyRules, Treatment},
    },
    net::{Address, Hook, Mark},
};
use rules::{
    evaluate::{
        AddressType, Assumption, Branch, Device, Effect, End, Ip, Kind, Packet, Question, Route, Step, Truth, traverse,
    },
    save::Dump,
};

use super::{
    Outside, Syn,
    answers::with_facts,
    node::{Node, Way, unspecified},
    ruleset::Ruleset,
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
    pub rules: &'a Ruleset,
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
    pub fn new(syn: Syn, rules: &'a Ruleset, outside: &'a Outside) -> Option<Self> {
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
            (to, _) => to,
        };
        let link = node.and_then(|node| node.link_with(to?).or_else(|| node.link_with(main_address(None)?)));
        let is_local = match node {
            Some(_) => !to.is_some_and(is_foreign),
            None => entry.is_none_or(|(_, entry)| entry.ip.is_none()),
        };
        let end = |ip: Option<IpAddr>, port, is_local| {
            let address_type = Some(if is_local { AddressType::Local } else { AddressType::Remote });
            End { ip: ip.map_or(Ip::Routable, Ip::Is), port, address_type }
        };
        let input = link.map_or(Device::Unknown { unlike: &INNER_DEVICES }, |link| Device::Named(link.name.clone()));
        let (source, destination) = (end(syn.from, None, false), end(to, Some(syn.port), is_local));
        let mut packet = Packet::arriving(syn.family, Kind::Syn, source, destination, input);
        packet.has_reverse_path = Truth::Yes;
        let is_forwarding_off = with_facts(outside, |facts| {
            let is_off = |path: &String| facts.sysctl(path.clone()).known() == Some(&Some(0));
            link.is_some_and(|link| forwarding_switch(syn.family, &link.name, is_off).is_some())
        });
        let balancing = node
            .zip(to)
            .map(|(node, ip)| Balancing::of(Address { ip, port: syn.port }, &node.virtual_services, &node.links));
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
    pub fn branches<'d>(&self, dumps: &[&'d Dump]) -> Vec<Branch<'d>> {
        let mut distinct: Vec<Branch> = Vec::new();
        let branches = traverse(dumps, self.packet.clone(), &self.native_targets(), |branch| self.route(branch));
        for mut branch in branches.into_iter().flat_map(|branch| self.through_ipvs(dumps, branch)) {
            if branch.assumptions.iter().any(|assumption| self.is_insider(assumption) == Some(true)) {
                continue;
            }
            branch.assumptions.retain(|assumption| self.is_insider(assumption).is_none());
            let end = |branch: &Branch<'d>| {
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

    /// Whether an assumption makes the client a pod, or one that session affinity knows. `None` if it
    /// is about something else. In nat, kube-proxy asks for a source only to tell those, and for source ranges.
    fn is_insider(&self, assumption: &Assumption) -> Option<bool> {
        let Assumption::Rule { rule, questions, matches } = assumption else { return None };
        if rule.table != "nat" || !rule.chain.starts_with("KUBE-") || rule.chain.starts_with("KUBE-FW-") {
            return None;
        }
        match questions[..] {
            [Question::Basic(option)] if option.name == "-s" => Some(*matches != option.is_negated),
            [Question::Module("recent")] => Some(*matches),
            _ => None,
        }
    }

    /// kube-proxy's entry for the SYN, if it is in nftables mode and the SYN gets that far.
    pub fn native_entry(&self) -> Option<&'a ProxyEntry> {
        let (proxy, entry) = self.entry.filter(|(proxy, _)| proxy.backend == Backend::Nftables)?;
        (proxy.hooked.contains(&Hook::Prerouting) && self.is_served()).then_some(entry)
    }

    /// Whether kube-proxy's rules are for the address that is asked about.
    pub fn is_served(&self) -> bool {
        let served = self
            .entry
            .filter(|(_, entry)| entry.ip.is_none())
            .and_then(|(proxy, _)| proxy.node_port_addresses.as_ref());
        let to = self.packet.destination.ip.exact();
        served.is_none_or(|served| served.iter().any(|network| to.is_none_or(|to| network.contains(&to))))
    }

    pub fn native_targets(&self) -> Vec<End> {
        let Some(entry) = self.native_entry().filter(|entry| entry.treatment == Treatment::Translate) else {
            return Vec::new();
        };
        if self.is_outside_source_ranges() {
            return Vec::new();
        }
        match self.rules.native_endpoints.get(&entry.port).filter(|_| entry.ip.is_none()) {
            Some(targets) => {
                targets.iter().map(|target| target.map_or(End::UNKNOWN, |it| End::new(it, None))).collect()
            }
            None => vec![End::UNKNOWN],
        }
    }

    /// kube-proxy's native rule for this is not evaluated, so the Service itself is asked.
    fn is_outside_source_ranges(&self) -> bool {
        let (Some(client), destination) = (self.syn.from, self.address(self.packet.destination)) else { return false };
        with_facts(self.outside, |facts| {
            facts
                .services(destination)
                .known()
                .is_some_and(|lookup| lookup.matches.iter().any(|port| port.excludes(client)))
        })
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
        let is_for_pod = translation(branch).is_none_or(|step| step.rule.chain.starts_with("KUBE-"));
        let unknown = Device::Unknown { unlike: if is_for_pod { PODLESS_DEVICES } else { &[] } };
        match (self.way(&branch.packet), branch.packet.destination.ip.exact()) {
            (Some(Way::Local), _) => Route::Local,
            (Some(Way::Out(link)), _) if !self.is_forwarding_off => {
                Route::Forward(link.map_or(unknown, |link| Device::Named(link.name.clone())))
            }
            (Some(_), _) => Route::Nowhere,
            (None, Some(ip)) if ip.is_loopback() || Some(ip) == self.syn.to && translation(branch).is_some() => {
                Route::Local
            }
            (None, Some(_)) => Route::Forward(unknown),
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

/// The iptables rule that makes the DNAT.
pub fn translation<'b, 'd>(branch: &'b Branch<'d>) -> Option<&'b Step<'d>> {
    branch.steps.iter().find(|step| matches!(step.effect, Effect::Dnat(_)))
}
