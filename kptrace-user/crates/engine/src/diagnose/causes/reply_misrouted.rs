use crate::diagnose::routing;
use model::{event::Device, facts::node::Link, report::Outcome};

use super::*;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::ReplyRouting, find)];

fn find(case: &Case) -> Option<Cause> {
    let Names { request, answer, .. } = case.names();
    let transmission = case.transmission;
    let is_stuck = case.assessment.outcome == Outcome::Unanswered
        || case.packet_drop().is_some_and(|dropped| dropped.is_on_node());
    if !transmission.has_answer() || !(case.assessment.came_again || is_stuck) {
        return None;
    }
    // A bridge or bond and its ports are one way in.
    let top = |device: &Device| case.link(device.index).and_then(|link| link.master).unwrap_or(device.index);
    let (arrival, departure) = (transmission.request.inputs().last()?, transmission.reply.outputs().next()?);
    // Only a hook shows the VLAN or macvlan that a packet came in by, and not just the device below it.
    // Without hooks, the address that was called stands in.
    let shares_device = || {
        transmission.reply.outputs().any(|output| transmission.request.inputs().any(|input| top(input) == top(output)))
    };
    let is_stacked = |link: &&Link| link.is_kind("vlan") || link.is_kind("macvlan");
    let has_address = |link: &&Link| link.addresses.iter().any(|it| it.addr() == case.destination().ip);
    let called = case.links().into_iter().flatten().filter(is_stacked).find(has_address).filter(|_| !case.sees_hooks());
    let arrival = &called
        .map_or_else(|| arrival.clone(), |link| Device { index: link.index, name: link.name.clone(), ..*arrival });
    let is_same_way =
        if case.sees_hooks() || called.is_some() { top(arrival) == top(departure) } else { shares_device() };
    if is_same_way || transmission.is_client_local {
        return None;
    }
    let client = case.client().ip;
    let sequel =
        if case.assessment.came_again { "and the client sent its SYN again" } else { "where it got no further" };
    let summary = format!(
        "The {request} came in by {}, but the {answer} was routed out by {}, {sequel}.",
        arrival.name, departure.name
    );
    let route = routing::route_off_link(case, client, case.destination().ip, arrival);
    let fix = match route {
        Some(route) => routing::delete_route(
            case,
            route,
            format!("{client} is on the link of {}: remove the route that leads elsewhere.", arrival.name),
        ),
        None => Fix::new(format!(
            "Route {client} by {}, or add a routing rule so that replies from {} leave by it. To see the route: ip route get {client}",
            arrival.name,
            case.destination().ip
        )),
    };
    let evidence = route.map_or_else(
        || format!("This node routes {client} by {}.", departure.name),
        |route| format!("The route to the client is {}.", routing::route_words(case, route)),
    );
    Some(Cause::new(CauseCode::ReplyMisrouted, Certainty::Inferred, summary).on_reply().because(evidence).fix(fix))
}
