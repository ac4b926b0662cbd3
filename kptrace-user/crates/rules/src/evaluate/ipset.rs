//! Looks a packet up in an ipset.

use model::net::Family;

use super::{End, Kind, Packet, Truth, field::Value};
use crate::{
    ipset::{Member, Part, Set, Sets},
    rule::Side,
};

/// `sides` has the end of the packet for each dimension of the set.
pub fn contains(sets: &Sets, name: &str, sides: &[Side], packet: &Packet) -> Truth {
    let ends: Vec<End> = sides.iter().map(|side| packet.end(*side)).collect();
    match sets.get(name) {
        // A list cannot hold another list.
        Some(Set::List(names)) => Truth::any(names.iter().map(|name| holds(sets.get(name), &ends, packet))),
        set => holds(set, &ends, packet),
    }
}

fn holds(set: Option<&Set>, ends: &[End], packet: &Packet) -> Truth {
    let Some(Set::Members { dimensions, members, .. }) = set else { return Truth::Undecided };
    if ends.len() < dimensions.len() {
        return Truth::No;
    }
    let covers =
        |member: &Member| Truth::all(member.parts.iter().zip(ends).map(|(part, end)| fits(part, *end, packet)));
    let covering = members.iter().map(|member| (member, covers(member))).filter(|(_, truth)| *truth != Truth::No);
    // The kernel tries the narrowest networks first, and stops at the first member that it finds.
    let mut covering: Vec<_> = covering.collect();
    covering.sort_by_cached_key(|(member, _)| member.parts.iter().map(prefix_length).collect::<Vec<_>>());
    covering.into_iter().fold(
        Truth::No,
        |wider, (member, truth)| {
            if member.is_exception { wider.min(!truth) } else { wider.max(truth) }
        },
    )
}

fn fits(part: &Part, end: End, packet: &Packet) -> Truth {
    match part {
        Part::Network(network) if Family::of(network.addr()) != packet.family => Truth::No,
        Part::Network(network) => Value::of_ip(end.ip, packet.family).fits(&(*network).into()).into(),
        Part::Ports(Some(protocol), _) if *protocol != packet.kind.protocol(packet.family) => Truth::No,
        Part::Ports(protocol, _) if packet.kind == Kind::Ipip => protocol.is_some().into(),
        Part::Ports(_, ports) => end.port.map(|port| ports.contains(&port)).into(),
    }
}

fn prefix_length(part: &Part) -> u8 {
    match part {
        Part::Network(network) => network.prefix_len(),
        Part::Ports(..) => 0,
    }
}
