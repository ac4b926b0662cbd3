//! Chooses the traffic that a fix lets past a rule, and has the rule's owner put it into its own language.

use std::net::IpAddr;

use ipnet::IpNet;
use model::{
    event::{Conntrack, PacketEvent, Tunnel as SeenTunnel, TunnelKind},
    facts::rules::{Chain, ChainId},
    net::{Family, Hook},
    report::Fix,
};
use rules::owner::{
    self, Connection, Opening, Stop, Traffic, Tunnel, kube_proxy,
    raw::{self, Place},
};

use super::{case::Case, decision::Decision, ipvs, second_stop};
use crate::attempt::PacketDrop;

/// A command for each of more networks would be too long to read.
const MAX_PEER_NETWORKS: usize = 6;

impl owner::Node for Case<'_> {
    fn chain(&self, id: ChainId) -> Option<&Chain> {
        self.facts.recent().chain(id).known()?.as_ref()
    }

    fn iptables(&self, chain: &ChainId) -> String {
        let (backend, family) = (chain.table.backend, chain.table.family.ip_family().unwrap_or(self.family()));
        self.facts.iptables((backend, family)).known().cloned().unwrap_or_else(|| backend.program(family))
    }
}

/// Gives `fix` the command that puts `rule` at the head of `chain`.
pub fn insert_iptables(case: &Case, fix: Fix, chain: &ChainId, rule: &str) -> Fix {
    let (command, undo) = raw::iptables(case, chain, Place::First, rule);
    fix.command(command, undo)
}

/// An accept at the head of `chain`, for connections such as that of `event`. It has no advice.
pub fn accept_first(case: &Case, chain: &ChainId, event: &PacketEvent, hook: Option<Hook>) -> Opening {
    raw::accept(case, chain, Place::First, case.family(), hook, &connection(case, event))
}

/// How to let the packet past its verdict, and in words the other places where the same firewall would stop
/// the connection. The opening covers those too.
pub fn open(case: &Case, dropped: PacketDrop, verdict: &Decision) -> (Opening, Vec<String>) {
    let stop = verdict.stop(case, dropped);
    let traffic = match dropped.seen.tunnel {
        Some(tunnel) => self::tunnel(case, tunnel, &stop),
        None => cluster(case, dropped.seen.event, &stop).unwrap_or_else(|| connection(case, dropped.seen.event)),
    };
    let (mut opening, mut others) = (stop.allow(&traffic), Vec::new());
    for second in if stop.is_default() { second_stop::find(case, dropped) } else { Vec::new() } {
        let next = second.stop(case);
        let traffic = second.traffic.clone().or_else(|| cluster(case, dropped.seen.event, &next));
        let is_same_firewall = next.chain.table == stop.chain.table && next.is_default();
        let Some(traffic) = traffic.filter(|_| is_same_firewall) else { continue };
        let name = second.verdict.clone().with_owner(next.owner()).name();
        others.push(format!("Once that is allowed, {name} would stop {traffic} too."));
        opening.advice += &format!(" The same goes for {traffic}.");
        let is_complete = !opening.commands.is_empty();
        opening.commands.extend(next.allow(&traffic).commands.into_iter().filter(|_| is_complete));
    }
    (opening, others)
}

/// For a case [inside a pod](Case::in_pod).
pub fn in_pod(pod: &Case, dropped: PacketDrop, verdict: &Decision) -> Opening {
    let chain = verdict.id.chain.table.chain(verdict.base_chain());
    let Traffic::Connection(connection) = connection(pod, dropped.seen.event) else { return Opening::default() };
    // A match on conntrack would turn it on in the pod.
    let traffic = Traffic::Connection(Connection { is_tracked: false, is_translated: false, ..connection });
    raw::accept(pod, &chain, Place::First, pod.family(), dropped.known_hook(), &traffic)
}

pub fn pod_network(case: &Case, address: IpAddr) -> Option<IpNet> {
    case.facts.recent().pod_network(case.family()).known()?.filter(|pods| pods.contains(&address))
}

fn connection(case: &Case, event: &PacketEvent) -> Traffic {
    let is_reply = event.packet.is_reply();
    let server = if is_reply { event.tuple.source } else { event.tuple.destination };
    Traffic::Connection(Connection {
        protocol: case.protocol(),
        asked: case.destination(),
        server,
        pods: pod_network(case, server.ip),
        is_reply,
        is_tracked: !matches!(event.conntrack, Conntrack::None | Conntrack::Untracked),
        is_translated: case.transmission.dnat.is_some(),
    })
}

/// A default of FORWARD stops every port alike, so opening one would leave the others failing.
fn cluster(case: &Case, event: &PacketEvent, stop: &Stop) -> Option<Traffic> {
    (stop.hook == Some(Hook::Forward) && stop.is_default()).then_some(())?;
    let pods = [event.tuple.source, event.tuple.destination].into_iter().find_map(|end| pod_network(case, end.ip));
    let is_for_service = case.intent.is_some() && case.transmission.dnat.is_some() && ipvs::balancer(case).is_none();
    // kube-proxy accepts what it masquerades, as for an endpoint on another node's own address.
    let accepts = stop.node.chain(stop.chain.table.chain(kube_proxy::FORWARD)).is_some_and(|it| !it.rules.is_empty());
    (pods.is_some() || is_for_service && stop.owner().is_none())
        .then_some(Traffic::Cluster { pods, has_services: pods.is_none() || !accepts })
}

fn tunnel(case: &Case, tunnel: SeenTunnel, stop: &Stop) -> Traffic {
    let outer = tunnel.outer.tuple;
    let is_outgoing = case.is_local(outer.source.ip) == Some(true);
    let peer = if is_outgoing { outer.destination.ip } else { outer.source.ip };
    let port = (tunnel.kind != TunnelKind::Ipip).then_some(outer.destination.port);
    let devices = case.links().into_iter().flatten().filter(|link| port.is_some() && link.tunnel_port == port);
    let others = devices.filter_map(|link| case.facts.recent().tunnel_peers(link.index).known()).flatten();
    let peers = match stop.is_default() {
        true => peer_networks(case, [peer].into_iter().chain(others.copied())),
        false => vec![peer.into()],
    };
    Traffic::Tunnel(Tunnel { protocol: if case.family() == Family::Ipv4 { 4 } else { 41 }, port, peers, is_outgoing })
}

/// A peer in one of the node's own subnets stands for that subnet, where the next node will be too.
pub fn peer_networks(case: &Case, peers: impl Iterator<Item = IpAddr>) -> Vec<IpNet> {
    let mut networks = Vec::new();
    for peer in peers {
        let own = case.links().into_iter().flatten().flat_map(|link| &link.addresses);
        let network =
            own.filter(|own| own.contains(&peer)).max_by_key(|own| own.prefix_len()).map_or(peer.into(), IpNet::trunc);
        if !networks.contains(&network) && networks.len() < MAX_PEER_NETWORKS {
            networks.push(network);
        }
    }
    networks
}
