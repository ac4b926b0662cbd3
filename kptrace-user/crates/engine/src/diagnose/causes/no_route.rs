use ipnet::IpNet;
use model::{
    event::{Packet, Place},
    facts::node::{Route, RouteKind, RoutingRule},
    net::Protocol,
    net::{Family, Hook, Mark},
    report::Scope,
};

use super::*;
use crate::diagnose::{
    routing::{self, Choice, MAIN_TABLE, Question},
    words,
};

const MAIN_RULE: u32 = 32766;

pub const FINDERS: &[Finder] = &[
    Finder::stops(Stage::Routing, refused_by_routing),
    // For a pod of this node, more can be said.
    Finder::misdirects(Stage::Routing, |case| {
        took_default_route(case).filter(|_| wrong_pod::misrouted(case).is_none())
    }),
    Finder::stops(Stage::Server, for_reply),
];

pub fn refused_by_routing(case: &Case) -> Option<Cause> {
    let dropped =
        case.packet_drop().filter(|dropped| dropped.is_on_node() && case.verdict.is_none() && !case.is_answered())?;
    let is_routing_step = match dropped.before.map(|before| &before.place) {
        Some(Place::Passed(Hook::Prerouting) | Place::Received | Place::Sent) => {
            let has_reached_tcp = dropped.direction() == Direction::Request
                && (case.transmission.reply_packet() == Some(Packet::Reset)
                    || case.protocol() == Protocol::Udp && case.server().is_some());
            case.netfilter_drop().is_none() && !dropped.reason().starts_with("TC_") && !has_reached_tcp
        }
        // A local packet is routed again after its DNAT, inside the hook.
        Some(Place::Entered(Hook::Output)) => case.transmission.dnat.is_some(),
        _ => false,
    };
    let is_named = dropped.reason().ends_with("NOROUTES");
    let mut question = Question::about(dropped.seen.event);
    if case.transmission.last_path().is_made_on_node() {
        question.input = "lo";
    }
    if !(is_routing_step || is_named) || case.is_local(question.to)? {
        return None;
    }
    // The kernel gives the same reason for a missing route, a blackhole and a routing rule.
    case.facts.routing(question.to).known()?;
    let refusal = match (refusal(case, &question), routing::choose_route(case, &question)) {
        (Some(refusal), _) => refusal,
        (None, Some(Choice::Route(_, route))) if is_named => return Some(despite_route(case, dropped, route)),
        (None, None) if is_named => {
            let words = format!("the kernel found no route to {}", question.to);
            Refusal { words, chosen_by: None, fix: Fix::new(add_route_advice(case, &question)) }
        }
        _ => return None,
    };
    let bound = if dropped.direction() == Direction::Request { case.target_name() } else { "the client".into() };
    let summary = format!("The {} is bound for {bound}, but {}.", dropped.packet_name(), refusal.words);
    let cause = Cause::new(CauseCode::NoRoute, Certainty::Observed, summary).at(dropped);
    Some(cause.also(words::drop_evidence(case, dropped)).also(refusal.chosen_by).fix(refusal.fix))
}

/// Why the routes give a packet no way.
pub struct Refusal {
    pub words: String,
    /// In words, the routing rule, unless it is the usual one.
    pub chosen_by: Option<String>,
    pub fix: Fix,
}

/// `None` if there is a route, or if that is not known.
pub fn refusal(case: &Case, question: &Question) -> Option<Refusal> {
    let (to, missing) = (question.to, Fix::new(add_route_advice(case, question)));
    let (words, rule, fix) = match routing::choose_route(case, question)? {
        Choice::RuleRefuses(rule, refusal) => {
            (format!("a routing rule for {to} says {}", refusal.name()), Some(rule), bypass(rule, question))
        }
        Choice::Route(rule, route) if matches!(route.kind, RouteKind::Refuse(_)) => {
            let words = routing::route_words(case, route);
            let fix = match route.table {
                MAIN_TABLE if route.network.prefix_len() > 0 => routing::delete_route(
                    case,
                    route,
                    format!("Remove that route if it is a mistake. Else: {}", missing.summary),
                ),
                MAIN_TABLE => missing,
                _ => bypass(rule, question),
            };
            (format!("the route for {to} is {words}"), Some(rule).filter(|rule| rule.priority != MAIN_RULE), fix)
        }
        Choice::Nothing => (format!("{} has no route to {to}", case.host()), None, missing),
        Choice::Route(..) => return None,
    };
    let chosen_by = rule.map(|rule| match rule.mark {
        Some((value, mask)) => format!(
            "Routing rule {} chose it, because the packet's mark {} matches its fwmark {value}/{mask}.",
            rule.priority, question.mark
        ),
        None => format!("Routing rule {} chose it.", rule.priority),
    });
    Some(Refusal { words, chosen_by, fix })
}

fn despite_route(case: &Case, dropped: PacketDrop, route: &Route) -> Cause {
    let (summary, advice) = match tunnel::dropped_by_device(case) {
        Some((_, device)) => (
            format!(
                "{} found no route for the tunnel packet that would carry the {}.",
                device.name, dropped.seen.packet
            ),
            "Check this node's route to the other nodes, and the address and the device that the tunnel is bound to.",
        ),
        None => (
            format!("The kernel found no route for the {}, though there is one now.", dropped.packet_name()),
            "The route may have been away for a moment. Follow it with ip monitor route.",
        ),
    };
    let cause = Cause::new(CauseCode::NoRoute, Certainty::Inferred, summary)
        .at(dropped)
        .also(words::drop_evidence(case, dropped));
    cause.because(format!("The packet's own route is {}.", routing::route_words(case, route))).fix(Fix::new(advice))
}

/// TCP ignores a SYN that it could not answer, and no probe shows that.
pub fn for_reply(case: &Case) -> Option<Cause> {
    let Names { protocol, request, answer, .. } = case.names();
    let is_ignored = case.is_unanswered() && case.transmission.reply.is_empty();
    let tuple = case
        .transmission
        .request
        .last()
        .filter(|last| is_ignored && last.scope == Scope::Node && last.tunnel.is_none())?
        .tuple;
    let (case, to) = (&case.lenient_with_old_recordings(), tuple.source.ip);
    case.is_local(tuple.destination.ip)?.then_some(())?;
    let what = refusal(case, &Question { from: tuple.destination.ip, to, mark: Mark(0), input: "lo" })?.words;
    let cause = Cause::new(
        CauseCode::NoRoute,
        Certainty::Inferred,
        format!("The {request} arrived, but {what}, so {protocol} cannot answer it."),
    );
    Some(
        cause
            .on_reply()
            .because(format!("No {answer} was made."))
            .fix(Fix::new(format!("Add a route to {to}, or a default route."))),
    )
}

/// A pod's address that only the default route covers, on a node whose pods are on an overlay.
fn took_default_route(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let last = case
        .transmission
        .request
        .on_node()
        .next_back()
        .filter(|last| last.tunnel.is_none() && case.transmission.dnat.is_some() && !case.may_have_worked())?;
    let (target, output) = (case.target().ip, case.link(case.transmission.request.outputs().next()?.index)?);
    let pod_network = IpNet::new(target, if target.is_ipv4() { 16 } else { 32 }).ok()?;
    let has_pod_address =
        |link: &&model::facts::node::Link| link.addresses.iter().any(|address| pod_network.contains(&address.addr()));
    // These CNIs always give their device an address, and its routes go when that does.
    let has_lost_its_address = |link: &model::facts::node::Link| {
        let is_of_family = |address: &IpNet| Family::of(address.addr()) == Family::Ipv4;
        target.is_ipv4()
            && ["flannel.", "vxlan.calico"].iter().any(|name| link.name.starts_with(name))
            && !link.addresses.iter().any(is_of_family)
    };
    let overlay = case
        .links()?
        .iter()
        .filter(|link| link.is_tunnel())
        .find(|link| has_pod_address(link) || has_lost_its_address(link))
        .filter(|_| !output.is_tunnel() && !has_pod_address(&output))?;
    let question = Question {
        to: target,
        ..Question::about(
            case.transmission.request.bare().find(|seen| seen.tuple.destination.ip == target).unwrap_or(last),
        )
    };
    let Choice::Route(rule, route) = routing::choose_route(case, &question)? else { return None };
    if route.network.prefix_len() > 0 {
        return None;
    }
    let summary = format!(
        "This node has no route to {}, so the {request} took the default route by {} instead of the overlay {}.",
        case.target_name(),
        output.name,
        overlay.name
    );
    let fix =
        if route.table == MAIN_TABLE { Fix::new(add_route_advice(case, &question)) } else { bypass(rule, &question) };
    let cause = Cause::new(CauseCode::NoRoute, Certainty::Inferred, summary).because(format!(
        "Routing rule {} chose {}.",
        rule.priority,
        routing::route_words(case, route)
    ));
    Some(
        cause
            .because(format!(
                "{} has {}, and is {}.",
                overlay.name,
                if has_pod_address(&overlay) { "an address in the pod's network" } else { "lost its address" },
                if overlay.is_up { "up" } else { "down" }
            ))
            .fix(fix),
    )
}

fn add_route_advice(case: &Case, question: &Question) -> String {
    if question.to == case.target().ip && case.intent.is_some() && !case.is_in_pod {
        "Restart the CNI's agent on this node, which keeps the routes to pods, and compare ip route with a working node's.".into()
    } else {
        format!("Add a route to {}.", question.to)
    }
}

fn bypass(rule: &RoutingRule, question: &Question) -> Fix {
    let (ip, priority) = (Family::of(question.to).ip_command(), rule.priority);
    let selector = match rule.mark.filter(|_| !rule.is_inverted) {
        Some((value, mask)) => format!("fwmark {value}/{mask} to {}", question.to),
        None => format!("to {}", question.to),
    };
    let words = format!("pref {} {selector} lookup main", priority.saturating_sub(1));
    Fix::new(format!("Change routing rule {priority} so that it leaves this traffic alone. Until then, this puts the main table ahead of it for this one address."))
        .command(format!("{ip} rule add {words}"), format!("{ip} rule del {words}"))
        .lasting("Lasts until a reboot.")
}
