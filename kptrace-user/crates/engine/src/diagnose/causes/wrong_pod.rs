//! `misrouted` and `duplicate-address`: the SYN is for a pod of this node, and goes to another place.

use model::{
    facts::node::{Link, WiredPod},
    report::Scope,
    text,
};

use super::*;
use crate::diagnose::{
    pods,
    routing::{self, Choice, Question},
};

pub const FINDERS: &[Finder] =
    &[Finder::stops(Stage::Routing, misrouted), Finder::stops(Stage::NextHop, duplicate_address)];

/// The pods that have the target's address, each with the node's end of its link.
fn holders<'a>(case: &Case<'a>) -> Option<Vec<(&'a WiredPod, &'a Link)>> {
    let is_elsewhere = case.pod().and_then(|pod| pod.node).is_some_and(|node| node != *case.node_name());
    let is_stopped_here = case.netfilter_drop().is_some_and(|dropped| dropped.is_on_node());
    if case.transmission.has_syn_ack()
        || case.is_predicted()
        || is_elsewhere
        || is_stopped_here
        || case.is_local(case.target().ip)?
    {
        return None;
    }
    let pods = pods::with_address(case, case.target().ip)?;
    Some(pods.filter_map(|pod| Some((pod, case.link(pod.device).filter(|link| link.is_up)?))).collect())
}

fn misrouted(case: &Case) -> Option<Cause> {
    let request = &case.transmission.request;
    let last = request
        .bare()
        .rfind(|seen| seen.tuple.destination == case.target() && seen.input.is_some())
        .or(request.bare().next_back())?;
    if request.iter().any(|seen| seen.scope == Scope::Pod) {
        return None;
    }
    let [(_, port)] = holders(case)?[..] else { return None };
    let (right, to) = (port.master.map_or(Some(port), |bridge| case.link(bridge))?, case.target().ip);
    let routing = case.lenient_with_old_recordings().facts.routing(to).known()?;
    let Choice::Route(_, taken) = routing::choose(routing, &Question { to, ..Question::about(last) })? else {
        return None;
    };
    let wrong = case.link(taken.device?).filter(|link| link.index != right.index)?;
    let unused = routing.routes.iter().find(|route| route.device == Some(right.index))?;
    let summary =
        format!("{} is behind {}, but this node routes the SYN by {}.", case.target_name(), right.name, wrong.name);
    let advice = format!(
        "Give {} a network that the pods do not use, or remove it. Until then, take its route away.",
        wrong.name
    );
    let fix = if taken.network.prefix_len() > 0 {
        routing::delete_route(case, taken, advice)
    } else {
        Fix::new(format!("Change the routing rules so that {to} is looked up in the table of its own route."))
    };
    let [taken, unused] = [taken, unused].map(|route| routing::route_words(case, route));
    let cause = Cause::new(CauseCode::Misrouted, Certainty::Observed, summary)
        .because(format!("The route {taken} wins over {unused}."));
    Some(cause.because(format!("The pod that has {to} is at the other end of {}.", port.name)).fix(fix))
}

fn duplicate_address(case: &Case) -> Option<Cause> {
    let sent = case.transmission.request.bare().next_back()?.output.as_ref()?;
    let holders = holders(case)?;
    let (_, winner) = holders.iter().find(|(_, link)| link.index == sent.index)?;
    let rivals: Vec<_> =
        holders.iter().filter(|(_, link)| link.master.is_some() && link.master == winner.master).collect();
    if rivals.len() < 2 {
        return None;
    }
    let devices = text::list(rivals.iter().map(|(_, link)| &link.name));
    let summary = format!(
        "More than one pod on this node has the address {}, behind {devices}. The SYN went to the one behind {}.",
        case.target().ip,
        winner.name
    );
    let evidence =
        rivals.iter().map(|(pod, link)| format!("{} leads to the network namespace {}.", link.name, pod.wiring.path));
    let fix = Fix::new(
        "Find which of them no running pod owns (crictl pods), and delete its device. Then find why the CNI gave the address out twice, as after its state was wiped.",
    );
    Some(Cause::new(CauseCode::DuplicateAddress, Certainty::Observed, summary).also(evidence).fix(fix))
}
