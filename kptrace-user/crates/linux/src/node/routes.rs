//! Routes, routing rules and neighbours.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use model::{
    facts::node::{Neighbour, NeighbourState, Refusal, Route, RouteKind, Routing, RoutingRule, RuleAction},
    net::{Family, Mark},
};
use netlink_bindings::{rt_neigh, rt_route, rt_rule};

use smol_str::SmolStr;

use super::links;
use crate::netlink::{self, Attributes, Socket};

pub fn covering(socket: &mut Socket, ip: IpAddr) -> io::Result<Routing> {
    let family = Family::of(ip);
    let request =
        rt_rule::Request::new().op_getrule_dump(&rt_rule::FibRuleHdr { family: family.number(), ..Default::default() });
    let read = |(header, attributes): (_, rt_rule::IterableFibRuleAttrs)| {
        Some((rule(header, attributes), attributes.get_l3mdev().is_ok()))
    };
    let listed = netlink::dump(socket, &request, read).unwrap_or_default();
    let vrfs = if listed.iter().any(|(_, is_for_vrfs)| *is_for_vrfs) { links::vrf_tables(socket)? } else { Vec::new() };
    let mut rules = with_vrfs(listed, &vrfs);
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

/// The one rule for all VRFs looks up the table of the packet's device, so it stands for a rule for each device.
fn with_vrfs(rules: Vec<(RoutingRule, bool)>, vrfs: &[(SmolStr, u32)]) -> Vec<RoutingRule> {
    let expand = |(rule, is_for_vrfs): (RoutingRule, bool)| {
        let for_device = |(name, table): &(SmolStr, u32)| {
            let action =
                if matches!(rule.action, RuleAction::Lookup(_)) { RuleAction::Lookup(*table) } else { rule.action };
            RoutingRule { input: Some(name.clone()), action, ..rule.clone() }
        };
        if is_for_vrfs { vrfs.iter().map(for_device).collect() } else { vec![rule] }
    };
    rules.into_iter().flat_map(expand).collect()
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
            TunId(_) | Oifname(_) | UidRange(_) | IpProto(_) | SportRange(_) | DportRange(_) | Dscp(_) | Flowlabel(_)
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

#[test]
fn the_rule_for_vrfs_applies_to_their_devices_alone() {
    let rule = |priority, table| RoutingRule { priority, action: RuleAction::Lookup(table), ..Default::default() };
    let listed = vec![(rule(1000, 0), true), (rule(32766, 254), false)];
    let of_vrf = RoutingRule { input: Some("eth1".into()), ..rule(1000, 10) };
    assert_eq!(with_vrfs(listed, &[("eth1".into(), 10)]), [of_vrf, rule(32766, 254)]);
}
