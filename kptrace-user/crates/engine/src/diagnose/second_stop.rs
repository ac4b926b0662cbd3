//! Finds where else the node's rules would stop a connection, once its first stop is mended. The evaluator is
//! asked about packets that were never sent, and only a stop that is certain counts.

use std::net::IpAddr;

use model::{
    event::TunnelKind,
    facts::{
        hook_query::{Entry, Fate, HookQuery, Kind, Party, Port, State},
        node::Link,
    },
    net::{Family, Hook, Mark, Protocol},
    report::Direction,
};
use rules::owner::{Stop, Traffic, Tunnel};

use super::{allow, case::Case, decision::Decision, hook_query};
use crate::attempt::PacketDrop;

pub struct SecondStop<'a> {
    pub verdict: Decision<'a>,
    query: HookQuery,
    /// `None` for the SYN itself.
    pub traffic: Option<Traffic>,
}

impl SecondStop<'_> {
    pub fn stop<'s>(&'s self, case: &'s Case) -> Stop<'s> {
        let HookQuery { hook, family, entered, input, output, .. } = &self.query;
        let (source, input, output) = (entered.source.ip, input.name(), output.name());
        Stop { hook: Some(*hook), source, input, output, ..self.verdict.place_of_stop(case, *family) }
    }
}

pub fn find<'a>(case: &Case<'a>, dropped: PacketDrop) -> Vec<SecondStop<'a>> {
    let case = &case.for_detail();
    let (tuple, hook) = (dropped.seen.tuple, dropped.known_hook());
    let link = |port: Port| case.links()?.iter().find(|link| Some(link.name.as_str()) == port.name());
    let route = |to| hook_query::port_toward(case, tuple.source.ip, to);
    // The tunnel that the SYN would leave by, or has come by.
    let ends = [tuple.destination.ip, tuple.source.ip].into_iter();
    let Some(device) = ends.filter_map(|end| link(route(end))).find(|link| link.tunnel_port.is_some()) else {
        return Vec::new();
    };
    let seen_peer =
        dropped.seen.tunnel.filter(|tunnel| tunnel.kind != TunnelKind::Ipip).map(|tunnel| tunnel.outer.tuple);
    let seen_peer =
        seen_peer.map(|outer| if hook == Some(Hook::Input) { outer.source.ip } else { outer.destination.ip });
    let known = case.facts.recent().tunnel_peers(device.index).known().into_iter().flatten().copied();
    let peers: Vec<IpAddr> = seen_peer.into_iter().chain(known).collect();
    let other_hooks =
        [Hook::Output, Hook::Input].into_iter().filter(|other| dropped.seen.tunnel.is_none() || hook != Some(*other));
    let of_tunnel = other_hooks.filter_map(|hook| of_tunnel(case, device, &peers, hook));
    let is_before_forward =
        hook == Some(Hook::Input) && dropped.seen.tunnel.is_some() && dropped.direction() == Direction::Request;
    let of_syn = (is_before_forward && case.is_local(tuple.destination.ip) == Some(false)).then(|| {
        let [source, destination] = [tuple.source, tuple.destination].map(|end| party(case, end.ip, Some(end.port)));
        let (input, output) = (Port::Plain(device.name.clone()), route(tuple.destination.ip));
        sure_stop(
            case,
            query(
                Hook::Forward,
                Kind::request(case.protocol()),
                Party { port: None, ..source },
                destination,
                input,
                output,
            )?,
            None,
        )
    });
    of_syn.flatten().into_iter().chain(of_tunnel).collect()
}

fn of_tunnel<'a>(case: &Case<'a>, device: &Link, peers: &[IpAddr], hook: Hook) -> Option<SecondStop<'a>> {
    let (peer, port, is_outgoing) = (*peers.first()?, device.tunnel_port, hook == Hook::Output);
    let uplink = hook_query::port_toward(case, peer, peer);
    let addresses = &case.links()?.iter().find(|link| Some(link.name.as_str()) == uplink.name())?.addresses;
    let own = addresses
        .iter()
        .filter(|own| Family::of(own.addr()) == Family::of(peer))
        .min_by_key(|own| !own.contains(&peer))?;
    let (from, to, input, output) = match is_outgoing {
        true => (own.addr(), peer, Port::Absent, uplink),
        false => (peer, own.addr(), uplink, Port::Absent),
    };
    let query = query(hook, Kind::Udp, party(case, from, None), party(case, to, port), input, output)?;
    let peers = allow::peer_networks(case, peers.iter().copied());
    sure_stop(case, query, Some(Traffic::Tunnel(Tunnel { protocol: Protocol::Udp as u8, port, peers, is_outgoing })))
}

fn party(case: &Case, ip: IpAddr, port: Option<u16>) -> Party {
    Party { ip: Some(ip), port, is_local: case.is_local(ip) }
}

/// About a connection's first packet. Each tunnel packet is one, since its source port is its own.
fn query(hook: Hook, kind: Kind, source: Party, destination: Party, input: Port, output: Port) -> Option<HookQuery> {
    let entered = State { source, destination, mark: Some(Mark(0)) };
    let entry =
        Entry::Tracked { is_new: true, client: source, server: destination, has_dnat: Some(false), has_snat: None };
    let (family, ended) = (Family::of(source.ip?), State { mark: None, ..entered });
    Some(HookQuery {
        hook,
        family,
        kind,
        entered,
        ended,
        input,
        output,
        entry,
        may_be_from_ipvs: false,
        fate: Fate::Dropped,
    })
}

fn sure_stop<'a>(case: &Case<'a>, query: HookQuery, traffic: Option<Traffic>) -> Option<SecondStop<'a>> {
    let evaluation = case.facts.evaluation(query.clone().into()).known().filter(|it| it.is_sure_to_stop)?;
    let [only] = &evaluation.findings[..] else { return None };
    Some(SecondStop { verdict: Decision::predicted(only), query, traffic })
}
