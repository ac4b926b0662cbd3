//! Works out which route a packet gets, as the kernel's policy routing does.

use std::net::IpAddr;

use model::{
    event::{Device, PacketEvent},
    facts::node::{Refusal, Route, RouteKind, Routing, RoutingRule, RuleAction},
    net::{Family, Mark},
    report::Fix,
    text,
};

use super::case::Case;

pub const MAIN_TABLE: u32 = 254;

pub struct Question<'a> {
    pub from: IpAddr,
    pub to: IpAddr,
    pub mark: Mark,
    /// `lo` for a packet that the node makes.
    pub input: &'a str,
}

impl<'a> Question<'a> {
    pub fn about(event: &'a PacketEvent) -> Self {
        let tuple = match event.packet {
            model::event::Packet::IcmpError(_) if event.tunnel.is_none() => event.tuple.reversed(),
            _ => event.outermost(),
        };
        let input = event.input.as_ref().map_or("lo", |device| &device.name);
        Self { from: tuple.source.ip, to: tuple.destination.ip, mark: event.mark, input }
    }
}

#[derive(Clone, Copy)]
pub enum Choice<'a> {
    Route(&'a RoutingRule, &'a Route),
    RuleRefuses(&'a RoutingRule, Refusal),
    Nothing,
}

/// `None` if a rule selects by something that is not known here.
pub fn choose<'a>(routing: &'a Routing, question: &Question) -> Option<Choice<'a>> {
    let mut skip_to = 0;
    for rule in &routing.rules {
        let matches = rule.from.is_none_or(|from| from.contains(&question.from))
            && rule.to.is_none_or(|to| to.contains(&question.to))
            && rule.mark.is_none_or(|(value, mask)| (question.mark.0 ^ value.0) & mask.0 == 0)
            && rule.input.as_ref().is_none_or(|input| input == question.input);
        if rule.priority < skip_to {
            continue;
        }
        if matches && rule.has_other_selectors {
            return None;
        }
        match rule.action {
            _ if matches == rule.is_inverted => {}
            RuleAction::Nothing => {}
            RuleAction::Goto(priority) => skip_to = priority,
            RuleAction::Refuse(refusal) => return Some(Choice::RuleRefuses(rule, refusal)),
            RuleAction::Lookup(table) => {
                let routes = routing.routes.iter().filter(|route| route.table == table);
                let best = routes.min_by_key(|route| (u8::MAX - route.network.prefix_len(), route.metric));
                let is_suppressed =
                    |route: &Route| rule.suppress_prefix.is_some_and(|limit| route.network.prefix_len() <= limit);
                if let Some(route) = best.filter(|route| route.kind != RouteKind::Throw && !is_suppressed(route)) {
                    return Some(Choice::Route(rule, route));
                }
            }
        }
    }
    Some(Choice::Nothing)
}

pub fn choose_route<'a>(case: &Case<'a>, question: &Question) -> Option<Choice<'a>> {
    choose(case.facts.routing(question.to).known()?, question)
}

/// The route as `ip route` takes it.
pub fn route_words(case: &Case, route: &Route) -> String {
    let mut words = match route.kind {
        RouteKind::Refuse(refusal) => format!("{} {}", refusal.name(), route.network),
        _ => route.network.to_string(),
    };
    if let Some(gateway) = route.gateway {
        words += &format!(" via {gateway}");
    }
    if let Some(link) = route.device.filter(|_| route.kind == RouteKind::Unicast).and_then(|index| case.link(index)) {
        words += &format!(" dev {}", text::word(&link.name));
    }
    if route.table != MAIN_TABLE {
        words += &format!(" table {}", route.table);
    }
    if route.metric != 0 {
        words += &format!(" metric {}", route.metric);
    }
    words
}

pub fn delete_route(case: &Case, route: &Route, summary: String) -> Fix {
    let (ip, words) = (Family::of(route.network.addr()).ip_command(), route_words(case, route));
    Fix::new(summary)
        .command(format!("{ip} route del {words}"), format!("{ip} route add {words}"))
        .lasting("Whatever added the route may add it again, at the latest after a reboot.")
}

/// The route to `peer`, if it leads away from `arrival` although the peer is on that very link.
pub fn route_off_link<'a>(case: &Case<'a>, peer: IpAddr, own: IpAddr, arrival: &Device) -> Option<&'a Route> {
    let subnet = case.link(arrival.index)?.addresses.iter().find(|subnet| subnet.contains(&peer))?;
    match choose_route(case, &Question { from: own, to: peer, mark: Mark(0), input: "lo" })? {
        Choice::Route(_, route)
            if route.device != Some(arrival.index) && route.network.prefix_len() > subnet.prefix_len() =>
        {
            Some(route)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(table: u32, network: &str, kind: RouteKind) -> Route {
        Route { table, network: network.parse().unwrap(), metric: 0, kind, gateway: None, device: None }
    }

    fn lookup(priority: u32, table: u32) -> RoutingRule {
        RoutingRule { priority, action: RuleAction::Lookup(table), ..RoutingRule::default() }
    }

    fn chosen(first: RoutingRule, kind: RouteKind, mark: u32) -> Option<String> {
        let routes = vec![
            route(52, "0.0.0.0/0", kind),
            route(254, "0.0.0.0/0", RouteKind::Unicast),
            route(254, "10.32.0.0/16", RouteKind::Unicast),
        ];
        let routing = Routing { rules: vec![first, lookup(32766, 254)], routes };
        let question =
            Question { from: [192, 0, 2, 1].into(), to: [10, 32, 2, 2].into(), mark: Mark(mark), input: "eth0" };
        match choose(&routing, &question)? {
            Choice::Route(_, route) => Some(format!("{} {}", route.table, route.network)),
            _ => Some("none".into()),
        }
    }

    #[test]
    fn a_mark_chooses_the_table_and_the_longest_prefix_the_route() {
        let marked = RoutingRule { mark: Some((Mark(0x4000), Mark(0x4000))), ..lookup(100, 52) };
        assert_eq!(chosen(marked.clone(), RouteKind::Unicast, 0x4001).unwrap(), "52 0.0.0.0/0");
        assert_eq!(chosen(marked.clone(), RouteKind::Unicast, 1).unwrap(), "254 10.32.0.0/16");
        assert_eq!(chosen(RoutingRule { is_inverted: true, ..marked }, RouteKind::Unicast, 1).unwrap(), "52 0.0.0.0/0");
    }

    #[test]
    fn thrown_and_suppressed_routes_pass_to_the_next_rule() {
        assert_eq!(chosen(lookup(100, 52), RouteKind::Throw, 0).unwrap(), "254 10.32.0.0/16");
        let suppressing = RoutingRule { suppress_prefix: Some(0), ..lookup(100, 52) };
        assert_eq!(chosen(suppressing, RouteKind::Unicast, 0).unwrap(), "254 10.32.0.0/16");
    }

    #[test]
    fn an_unknown_selector_gives_no_answer() {
        assert_eq!(chosen(RoutingRule { has_other_selectors: true, ..lookup(100, 52) }, RouteKind::Unicast, 0), None);
    }
}
