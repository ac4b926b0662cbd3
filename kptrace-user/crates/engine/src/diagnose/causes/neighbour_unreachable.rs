use std::net::IpAddr;

use model::{
    event::{IcmpMeaning, Place},
    facts::node::{Neighbour, NeighbourState},
    net::Address,
    report::Outcome,
    text,
};

use super::*;
use crate::diagnose::{
    routing::{self, Choice, Question},
    unseen, words,
};

/// Each takes a lookup of its route.
const MAX_ENDPOINTS: usize = 16;

const CHECK_THE_POD: &str = "Check that the pod still runs and has this address, and that its veth is up and on the \
                             bridge. Deleting the pod makes its network anew.";

pub const FINDERS: &[Finder] =
    &[Finder::stops(Stage::NextHop, for_request), Finder::stops(Stage::ReplyNextHop, for_reply)];

pub fn for_request(case: &Case) -> Option<Cause> {
    let is_request = !case.transmission.has_answer();
    is_request
        .then(|| wrong_pod::unplugged(case).or_else(|| toward_the_target(case)).or_else(|| toward_an_endpoint(case)))?
}

pub fn for_reply(case: &Case) -> Option<Cause> {
    case.transmission.has_answer().then(|| toward_the_target(case))?
}

/// Without hooks, a SYN-ACK that waits for its next hop has not been seen at all.
pub fn for_unsent_reply(case: &Case) -> Option<Cause> {
    let answer = case.protocol().answer();
    let is_ignored = case.is_unanswered() && case.transmission.reply.is_empty();
    let question = Question { from: case.target().ip, to: case.client().ip, mark: model::net::Mark(0), input: "lo" };
    let Choice::Route(_, route) = is_ignored.then(|| routing::choose_route(case, &question))?? else { return None };
    let hop = route.gateway.unwrap_or(question.to);
    let state = case.facts.neighbour((route.device?, hop)).known()?.filter(|state| *state != NeighbourState::Known)?;
    let summary = format!("The next hop {hop} does not answer {}, so the {answer} cannot be sent.", protocol(hop));
    let cause = Cause::new(CauseCode::NeighbourUnreachable, Certainty::Inferred, summary).on_reply();
    Some(cause.because(format!("Its neighbour entry is {}.", state_name(state))).fix(Fix::new(check_the_gateway(hop))))
}

fn toward_the_target(case: &Case) -> Option<Cause> {
    // The other reasons that start so are about the table, or about a device that went down.
    let has_waited = |dropped: &PacketDrop| matches!(dropped.reason(), "NEIGH_FAILED" | "NEIGH_QUEUEFULL");
    let dropped = case.non_netfilter_drop().filter(|dropped| has_waited(dropped) || dropped.drop.reason.is_none());
    let is_named = dropped.as_ref().is_some_and(has_waited);
    // The packet waits for ARP for three seconds, and no probe fires until they are over.
    let last = match dropped {
        Some(dropped) => dropped.seen,
        // The kernel gave up, in a timer in which it may skip the probe for drops.
        None if case.packet_drop().is_none() && is_unreachable_from_here(case) => {
            *case.transmission.request.last().filter(|last| last.place != Place::Sent)?
        }
        None if case.assessment.outcome == Outcome::Unanswered => {
            *case.transmission.last_path().last().filter(|last| last.place != Place::Sent)?
        }
        None => return None,
    };
    let path = if last.packet.is_reply() { &case.transmission.reply } else { &case.transmission.request };
    let mut question = Question::about(
        path.on_node()
            .rfind(|seen| seen.place == Place::Passed(model::net::Hook::Prerouting) && last.tunnel.is_none())
            .unwrap_or(last.event),
    );
    question.to = Question::about(last.event).to;
    let route = match routing::choose_route(case, &question) {
        Some(Choice::Route(_, route)) => Some(route),
        _ => None,
    };
    let hop = route.and_then(|route| route.gateway).unwrap_or(question.to);
    let link = route.and_then(|route| case.link(route.device?));
    let state = link
        .and_then(|link| *case.facts.neighbour((link.index, hop)).known()?)
        .filter(|state| *state != NeighbourState::Known);
    if !is_named && (state.is_none() || last.scope != model::report::Scope::Node) {
        return None;
    }
    let device = link.map(|link| format!(" on {}", link.name)).unwrap_or_default();
    let (who, advice) = if route.is_none() {
        (format!("The next hop towards {}", question.to), "Check that the next hop is up and on that link.".to_owned())
    } else if hop == case.target().ip && !case.is_in_pod {
        (case.target_name(), CHECK_THE_POD.to_owned())
    } else {
        (format!("The next hop {hop}"), check_the_gateway(hop))
    };
    let summary = format!("{who} does not answer {}{device}, so the {} cannot be sent.", protocol(hop), last.packet);
    let entry = state.map(|state| format!("Its neighbour entry is {}.", state_name(state)));
    let mut cause =
        Cause::new(CauseCode::NeighbourUnreachable, Certainty::observed_if(is_named || case.sees_hooks()), summary);
    if last.packet.is_reply() {
        cause = cause.on_reply();
    }
    Some(cause.also(dropped.and_then(|dropped| words::drop_evidence(case, dropped))).also(entry).fix(Fix::new(advice)))
}

fn is_unreachable_from_here(case: &Case) -> bool {
    case.transmission.icmp_error() == Some(IcmpMeaning::HostUnreachable) && case.transmission.reply.is_made_on_node()
}

/// Without hooks, a SYN that waits for ARP is last seen before its DNAT, and its drop comes from a timer
/// in which the kernel may skip the tracepoint. The neighbour table shows the wait in either case.
fn toward_an_endpoint(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let is_waiting = case.assessment.outcome == Outcome::Unanswered
        && unseen::has_vanished(case)
        && case.transmission.reply.is_empty();
    let intent = case.intent.as_ref().filter(|intent| is_waiting && intent.wants_translation())?;
    let arrival = case.transmission.request.on_node().next_back()?;
    let unresolved = case.facts.unresolved_neighbours(case.family()).known().filter(|entries| !entries.is_empty())?;
    let mut endpoints: Vec<Address> = intent.port?.usable_endpoints().map(|endpoint| endpoint.address).collect();
    endpoints.sort_by_key(|endpoint| unresolved.iter().all(|entry| entry.ip != endpoint.ip));
    let next_hop = |endpoint: &Address| {
        let Choice::Route(_, route) =
            routing::choose_route(case, &Question { to: endpoint.ip, ..Question::about(arrival) })?
        else {
            return None;
        };
        unresolved.iter().find(|it| (Some(it.device), it.ip) == (route.device, route.gateway.unwrap_or(endpoint.ip)))
    };
    let mut hops: Vec<&Neighbour> = endpoints.iter().take(MAX_ENDPOINTS).filter_map(next_hop).collect();
    // An entry stays FAILED long after its last packet, so it counts only if the SYN had no other way.
    if hops.len() < endpoints.len() {
        hops.retain(|hop| hop.state == NeighbourState::Incomplete);
    }
    hops.sort_by_key(|hop| hop.ip);
    hops.dedup_by_key(|hop| hop.ip);
    let first = hops.first().filter(|_| case.server().is_none())?;
    let name = |hop: &&Neighbour| {
        let device = case.link(hop.device).map(|link| format!(" on {}", link.name)).unwrap_or_default();
        format!("{}{device}", hop.ip)
    };
    let summary = format!(
        "The {request} has not left this node, and on the way to the endpoints of {} there is no answer to {} from {}.",
        intent.service.name,
        protocol(first.ip),
        text::list(hops.iter().map(name))
    );
    let entries = hops.iter().map(|hop| format!("The neighbour entry of {} is {}.", hop.ip, state_name(hop.state)));
    let is_pod = endpoints.iter().any(|endpoint| endpoint.ip == first.ip);
    let advice = if is_pod { CHECK_THE_POD.into() } else { check_the_gateway(first.ip) };
    let cause = Cause::new(CauseCode::NeighbourUnreachable, Certainty::Inferred, summary).also(entries);
    Some(
        cause.because("Without netfilter programs, the endpoint that was chosen cannot be seen.").fix(Fix::new(advice)),
    )
}

fn check_the_gateway(hop: IpAddr) -> String {
    format!("Check that {hop} is up and on that link, and that the route through it is right.")
}

fn protocol(hop: IpAddr) -> &'static str {
    if hop.is_ipv4() { "ARP" } else { "neighbour discovery" }
}

fn state_name(state: NeighbourState) -> &'static str {
    if state == NeighbourState::Failed { "FAILED" } else { "INCOMPLETE" }
}
