//! Routes, routing rules and neighbours.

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
    let mut rules =
        netlink::dump(socket, &request, |(header, attributes)| Some(rule(header, attributes))).unwrap_or_default();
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

fn rule(header: rt_rule::FibRuleHdr, attributes: rt_rule::IterableFibRuleAttrs) -> RoutingRule {
    use rt_rule::{FibRuleAttrs::*, FrAct};
    const FIB_RULE_INVERT: u32 = 2;
    let is_other_selector = |attribute| {
        matches!(
            attribute,
            TunId(_)
                | Oifname(_)
                | L3mdev(_)
                | UidRange(_)
                | IpProto(_)
                | SportRange(_)
                | DportRange(_)
                | Dscp(_)
                | Flowlabel(_)
        )
    };
    RoutingRule {
        priority: attributes.get_priority().unwrap_or(0),
        from: attributes.get_src().ok().and_then(|ip| IpNet::new(ip, header.src_len).ok()),
        to: attributes.get_dst().ok().and_then(|ip| IpNet::new(ip, header.dst_len).ok()),
        mark: attributes.get_fwmask().ok().map(|mask| (Mark(attributes.get_fwmark().unwrap_or(0)), Mark(mask))),
        input: attributes.get_iifname().ok().map(netlink::name),
        is_inverted: header.flags & FIB_RULE_INVERT != 0,
        suppress_prefix: attributes.get_suppress_prefixlen().ok().and_then(|length| length.try_into().ok()),
        has_other_selectors: header.tos != 0 || attributes.flatten().any(is_other_selector),
        action: match FrAct::from_value(header.action.into()) {
            Some(FrAct::ToTbl) => RuleAction::Lookup(attributes.get_table().unwrap_or(header.table.into())),
            Some(FrAct::Goto) => RuleAction::Goto(attributes.get_goto().unwrap_or(0)),
            _ => refusal(header.action).map_or(RuleAction::Nothing, RuleAction::Refuse),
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
        let ip = attributes.get_dst().ok()?;
        Some(Neighbour { device: header.ndm_ifindex as u32, ip, state })
    })
}

/// Where a VXLAN device sends frames, by its forwarding database.
pub fn tunnel_peers(socket: &mut Socket, device: u32) -> io::Result<Vec<IpAddr>> {
    let header = rt_neigh::Ndmsg { ndm_family: libc::AF_BRIDGE as u8, ..Default::default() };
    let mut peers =
        netlink::dump(socket, &rt_neigh::Request::new().op_getneigh_dump(&header), |(header, attributes)| {
            attributes
                .get_dst()
                .ok()
                .filter(|ip| header.ndm_ifindex as u32 == device && !ip.is_multicast() && !ip.is_unspecified())
        })?;
    peers.sort();
    peers.dedup();
    Ok(peers)
}
