use super::*;
use crate::{
    diagnose::routing::{Choice, Question},
    facts::node::NeighbourState,
    observation::{IcmpMeaning, Place},
    report::Outcome,
};

pub fn find(case: &Case) -> Option<Cause> {
    let fall = case.plain_fall().filter(|fall| fall.reason().starts_with("NEIGH_") || fall.drop.reason.is_none());
    let is_named = fall.is_some_and(|fall| fall.reason().starts_with("NEIGH_"));
    // The packet waits for ARP for three seconds, and no probe fires until they are over.
    let last = match fall {
        Some(fall) => fall.seen,
        // The kernel gave up, in a timer in which it may skip the probe for drops.
        None if case.fall().is_none() && is_unreachable_from_here(case) => {
            *case.journey.request.last().filter(|last| last.place != Place::Sent)?
        }
        None if case.telling.outcome == Outcome::Unanswered => {
            *case.journey.last_leg().last().filter(|last| last.place != Place::Sent)?
        }
        None => return None,
    };
    let leg = if last.packet.is_reply() { &case.journey.reply } else { &case.journey.request };
    let mut question = Question::about(
        leg.on_node()
            .rfind(|seen| seen.place == Place::Passed(crate::net::Hook::Prerouting) && last.tunnel.is_none())
            .unwrap_or(last.sighting),
    );
    question.to = Question::about(last.sighting).to;
    let route = match case.choose_route(&question) {
        Some(Choice::Route(_, route)) => Some(route),
        _ => None,
    };
    let hop = route.and_then(|route| route.gateway).unwrap_or(question.to);
    let link = route.and_then(|route| case.link(route.device?));
    let state =
        link.and_then(|link| *case.facts.neighbour((link.index, hop))?).filter(|state| *state != NeighbourState::Known);
    if !is_named && (state.is_none() || last.scope != crate::report::Scope::Node) {
        return None;
    }
    let protocol = if hop.is_ipv4() { "ARP" } else { "neighbour discovery" };
    let device = link.map(|link| format!(" on {}", link.name)).unwrap_or_default();
    let (who, advice) = if route.is_none() {
        (format!("The next hop towards {}", question.to), "Check that the next hop is up and on that link.".to_owned())
    } else if hop == case.target().ip {
        (case.target_name(), "Check that the pod still runs and has this address, and that its veth is up and on the bridge. Deleting the pod makes its network anew.".to_owned())
    } else {
        (
            format!("The next hop {hop}"),
            format!("Check that {hop} is up and on that link, and that the route through it is right."),
        )
    };
    let summary = format!("{who} does not answer {protocol}{device}, so the {} cannot be sent.", last.packet);
    let entry = state.map(|state| {
        format!("Its neighbour entry is {}.", if state == NeighbourState::Failed { "FAILED" } else { "INCOMPLETE" })
    });
    let mut cause =
        Cause::new(CauseCode::NeighbourUnreachable, summary).observed_if(is_named || case.start.setup.hooks);
    if last.packet.is_reply() {
        cause = cause.on_reply();
    }
    Some(cause.also(fall.map(|fall| case.drop_evidence(fall))).also(entry).fix(Fix::new(advice)))
}

fn is_unreachable_from_here(case: &Case) -> bool {
    case.journey.icmp_error() == Some(IcmpMeaning::HostUnreachable) && case.journey.reply.is_made_on_node()
}
