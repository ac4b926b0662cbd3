//! Routes, routing rules and neighbours. The numbers are those of `rtnetlink.h` and `fib_rules.h`.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use model::{
    facts::node::{Neighbour, NeighbourState, Refusal, Route, RouteKind, Routing, RoutingRule, RuleAction},
    net::{Family, Mark},
};
use netlink_bindings::{rt_neigh, rt_route, rt_rule};

use crate::netlink::{self, Attributes, Socket};

pub fn covering(socket: &mut Socket, ip: IpAddr) -> io::Result<Routing> {
    let family = Family::of(ip);
    let request =
        rt_rule::Request::new().op_getrule_dump(&rt_rule::FibRuleHdr { family: family.number(), ..Default::default() });
    let mut rules = netlink::dump(socket, &request, |(header, attributes)| {
        Some(rule(family, header, Attributes(attributes.get_buf())))
    })
    .unwrap_or_default();
    if rules.is_empty() {
        // A kernel without policy routing has these two tables and no rules.
        rules = [(0, 255), (32766, 254)]
            .map(|(priority, table)| RoutingRule { priority, action: RuleAction::Lookup(table), ..Default::default() })
            .into();
    }
    let request = rt_route::Request::new()
        .op_getroute_dump(&rt_route::Rtmsg { rtm_family: family.number(), ..Default::default() });
    let routes = netlink::dump(socket, &request, |(header, attributes)| {
        route(family, header, Attributes(attributes.get_buf())).filter(|route| route.network.contains(&ip))
    })?;
    Ok(Routing { rules, routes })
}

fn refusal(number: u8) -> Option<Refusal> {
    match number {
        libc::RTN_BLACKHOLE => Some(Refusal::Blackhole),
        libc::RTN_UNREACHABLE => Some(Refusal::Unreachable),
        libc::RTN_PROHIBIT => Some(Refusal::Prohibit),
        _ => None,
    }
}

fn route(family: Family, header: rt_route::Rtmsg, attributes: Attributes) -> Option<Route> {
    let ip = family.ip(attributes.bytes(libc::RTA_DST).unwrap_or(&[0; 16]))?;
    Some(Route {
        table: attributes.u32(libc::RTA_TABLE).unwrap_or(header.rtm_table.into()),
        network: IpNet::new(ip, header.rtm_dst_len).ok()?,
        metric: attributes.u32(libc::RTA_PRIORITY).unwrap_or(0),
        kind: match header.rtm_type {
            libc::RTN_UNICAST => RouteKind::Unicast,
            libc::RTN_THROW => RouteKind::Throw,
            other => refusal(other).map_or(RouteKind::Local, RouteKind::Refuse),
        },
        gateway: attributes.bytes(libc::RTA_GATEWAY).and_then(|bytes| family.ip(bytes)),
        device: attributes.u32(libc::RTA_OIF),
    })
}

fn rule(family: Family, header: rt_rule::FibRuleHdr, attributes: Attributes) -> RoutingRule {
    /// The tunnel id, output device, VRF, user, protocol, ports, DSCP and flow label.
    const OTHER_SELECTORS: [u16; 9] = [12, 17, 19, 20, 22, 23, 24, 25, 26];
    const INVERTED: u32 = 2;
    let network = |kind, length| IpNet::new(family.ip(attributes.bytes(kind)?)?, length).ok();
    RoutingRule {
        priority: attributes.u32(6).unwrap_or(0),
        from: network(2, header.src_len),
        to: network(1, header.dst_len),
        mark: attributes.u32(16).map(|mask| (Mark(attributes.u32(10).unwrap_or(0)), Mark(mask))),
        input: attributes.text(3).map(Into::into),
        is_inverted: header.flags & INVERTED != 0,
        suppress_prefix: attributes.u32(14).and_then(|length| length.try_into().ok()),
        has_other_selectors: header.tos != 0 || OTHER_SELECTORS.iter().any(|kind| attributes.bytes(*kind).is_some()),
        action: match header.action {
            1 => RuleAction::Lookup(attributes.u32(15).unwrap_or(header.table.into())),
            2 => RuleAction::Goto(attributes.u32(4).unwrap_or(0)),
            other => refusal(other).map_or(RuleAction::Nothing, RuleAction::Refuse),
        },
    }
}

pub fn neighbours(socket: &mut Socket, family: Family) -> io::Result<Vec<Neighbour>> {
    let request = rt_neigh::Request::new()
        .op_getneigh_dump(&rt_neigh::Ndmsg { ndm_family: family.number(), ..Default::default() });
    netlink::dump(socket, &request, |(header, attributes)| {
        let state = match header.ndm_state {
            libc::NUD_INCOMPLETE => NeighbourState::Incomplete,
            libc::NUD_FAILED => NeighbourState::Failed,
            _ => NeighbourState::Known,
        };
        let ip = family.ip(Attributes(attributes.get_buf()).bytes(libc::NDA_DST)?)?;
        Some(Neighbour { device: header.ndm_ifindex as u32, ip, state })
    })
}
