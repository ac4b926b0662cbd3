//! The SYN is for a pod, and goes to another place or to none.

use model::{
    facts::node::{Link, Route, RouteKind, WiredPod},
    report::Scope,
    text,
};

use super::*;
use crate::diagnose::{
    pods,
    routing::{self, Choice, Question},
};

pub const FINDERS: &[Finder] = &[
    Finder::stops(Stage::Routing, misrouted),
    Finder::stops(Stage::Routing, taken_by_node),
    Finder::stops(Stage::NextHop, duplicate_address),
];

/// The pods that have the target's address, each with the node's end of its link.
fn holders<'a>(case: &Case<'a>) -> Option<Vec<(&'a WiredPod, &'a Link)>> {
    let is_elsewhere = case.pod().and_then(|pod| pod.node).is_some_and(|node| node != *case.node_name());
    let is_stopped_here = case.netfilter_drop().is_some_and(|dropped| dropped.is_on_node());
    if case.transmission.has_answer() || is_elsewhere || is_stopped_here || case.is_local(case.target().ip)? {
        return None;
    }
    let pods = pods::with_address(case, case.target().ip)?;
    let mut holders: Vec<_> = pods.filter_map(|pod| Some((pod, case.link(pod.device)?))).collect();
    // One that is down is a leftover, unless it is the only one.
    if holders.len() > 1 {
        holders.retain(|(_, link)| link.is_up);
    }
    Some(holders)
}

/// The node's end of the only pod that has the address, and the route that the SYN took instead of reaching it.
fn missed<'a>(case: &Case<'a>) -> Option<(&'a Link, &'a Route)> {
    let request = &case.transmission.request;
    let last = request
        .bare()
        .rfind(|seen| seen.tuple.destination == case.target() && seen.input.is_some())
        .or(request.bare().next_back())?;
    if request.iter().any(|seen| seen.scope == Scope::Pod) {
        return None;
    }
    let ([(_, port)], to) = (<[_; 1]>::try_from(holders(case)?).ok()?, case.target().ip);
    let routing = case.lenient_with_old_recordings().facts.routing(to).known()?;
    let Choice::Route(_, taken) = routing::choose(routing, &Question { to, ..Question::about(last) })? else {
        return None;
    };
    Some((port, taken))
}

/// The pod's device, or its bridge, is down, or the two have been parted.
pub fn unplugged(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let (port, taken) = missed(case).filter(|_| !case.is_in_pod)?;
    let (right, routed) = (leading_to(case, port)?, case.link(taken.device?)?);
    let set = |link: &Link, state: &str| format!("ip link set {} {state}", text::word(&link.name));
    let is_for_its_subnet = routed.is_kind("bridge") && taken.gateway.is_none();
    let (fault, command, undo) = match [port, right].into_iter().find(|link| !link.is_up) {
        Some(down) => (format!("{} is down", down.name), set(down, "up"), set(down, "down")),
        None if port.master.is_none() && is_for_its_subnet && !has_route_by(case, port) => {
            let master = format!("master {}", text::word(&routed.name));
            (format!("that device is not on the bridge {}", routed.name), set(port, &master), set(port, "nomaster"))
        }
        None => return None,
    };
    let summary =
        format!("{} is behind {}, and {fault}, so the {request} cannot reach it.", case.target_name(), port.name);
    // A device that goes down takes its routes with it.
    let (code, effect) = match is_for_its_subnet {
        true => (CauseCode::NeighbourUnreachable, format!("The pod cannot even answer ARP on {}.", routed.name)),
        false => (CauseCode::NoRoute, format!("The {request} took the route {}.", routing::route_words(case, taken))),
    };
    let fix =
        Fix::new("Connect the pod again, and find what changed its device. Deleting the pod makes its network anew.");
    Some(Cause::new(code, Certainty::Observed, summary).because(effect).fix(fix.command(command, undo)))
}

/// The device that a route to the pod must name. Open vSwitch's own device is always down, and is no such bridge.
fn leading_to<'a>(case: &Case<'a>, port: &'a Link) -> Option<&'a Link> {
    port.master.map_or(Some(port), |master| case.link(master).filter(|link| link.is_kind("bridge")))
}

fn has_route_by(case: &Case, link: &Link) -> bool {
    let routing = case.lenient_with_old_recordings().facts.routing(case.target().ip).known();
    routing.is_some_and(|routing| routing.routes.iter().any(|route| route.device == Some(link.index)))
}

pub fn misrouted(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let ((port, taken), to) = (missed(case)?, case.target().ip);
    let right = leading_to(case, port)?;
    let wrong = case.link(taken.device?).filter(|link| link.index != right.index)?;
    if let Some(cause) = unplugged(case) {
        return Some(cause);
    }
    let routing = case.lenient_with_old_recordings().facts.routing(to).known()?;
    let Some(unused) = routing.routes.iter().find(|route| route.device == Some(right.index)) else {
        return without_route(case, right, taken);
    };
    let summary = format!(
        "{} is behind {}, but this node routes the {request} by {}.",
        case.target_name(),
        right.name,
        wrong.name
    );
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

/// A route that is meant for the address may be a CNI's own way to its pods, so only the default route shows a fault.
fn without_route(case: &Case, right: &Link, taken: &Route) -> Option<Cause> {
    let request = case.names().request;
    let to = Some(case.target().ip).filter(|_| taken.network.prefix_len() == 0)?;
    let subnet = right.addresses.iter().find(|network| network.contains(&to)).map_or(to.into(), ipnet::IpNet::trunc);
    let summary = format!("{} is behind {}, and this node has no route to it there.", case.target_name(), right.name);
    let command =
        |verb| format!("{} route {verb} {subnet} dev {}", case.family().ip_command(), text::word(&right.name));
    let fix = Fix::new("Restore the route, and find what removed it.").command(command("add"), command("del"));
    let cause = Cause::new(CauseCode::NoRoute, Certainty::Observed, summary);
    let instead = format!("The {request} took the route {}.", routing::route_words(case, taken));
    Some(cause.because(instead).fix(fix.lasting("Lasts until a reboot, or until the device goes down.")))
}

/// The pod is on another node, and this node's own TCP got the SYN. One that a transparent proxy answers is no fault.
fn taken_by_node(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let own = case.facts.services(case.destination()).known()?.node.as_ref().filter(|_| !case.may_have_worked())?;
    let (target, to) = (case.target(), case.target().ip);
    let far = case.intent.as_ref()?.endpoint(target)?.node.as_ref().filter(|node| *node != own)?;
    let is_reset_here = case.is_port_closed() && case.transmission.reply.is_made_on_node();
    if !is_reset_here || case.netfilter_drop().is_some() {
        return None;
    }
    let holder = case.links()?.iter().find_map(|link| Some((link, link.addresses.iter().find(|it| it.addr() == to)?)));
    let (evidence, fix) = match holder {
        Some((link, address)) => {
            let command = |verb| format!("ip address {verb} {address} dev {}", text::word(&link.name));
            let fix = Fix::new("Take the address off this node, or give the pods a range that the nodes do not use.");
            (format!("{} has the address {address}.", link.name), fix.command(command("del"), command("add")))
        }
        None => {
            let arrival = case.transmission.request.bare().rfind(|seen| seen.input.is_some())?;
            let question = Question { to, ..Question::about(arrival) };
            let Choice::Route(_, route) = routing::choose_route(&case.for_detail(), &question)? else { return None };
            let route = Some(route).filter(|route| route.kind == RouteKind::Local)?;
            let fix =
                Fix::new("Remove that route. If a transparent proxy needs it, find why that proxy does not listen.");
            (format!("The local route {} covers it.", routing::route_words(case, route)), fix)
        }
    };
    let summary =
        format!("{} is on {far}, but this node takes {to} for its own address, and refuses the {request}.", target);
    Some(Cause::new(CauseCode::Misrouted, Certainty::Observed, summary).because(evidence).fix(fix))
}

fn duplicate_address(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let sent = case.transmission.request.bare().next_back().filter(|_| !case.is_predicted())?.output.as_ref()?;
    let holders = holders(case)?;
    let (_, winner) = holders.iter().find(|(_, link)| link.index == sent.index)?;
    let rivals: Vec<_> =
        holders.iter().filter(|(_, link)| link.master.is_some() && link.master == winner.master).collect();
    if rivals.len() < 2 {
        return None;
    }
    let devices = text::list(rivals.iter().map(|(_, link)| &link.name));
    let summary = format!(
        "More than one pod on this node has the address {}, behind {devices}. The {request} went to the one behind {}.",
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
