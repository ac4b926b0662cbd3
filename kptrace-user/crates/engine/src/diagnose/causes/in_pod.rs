//! The faults of a node, found inside the endpoint's or the client's pod.

use model::{facts::rules::Action, report::Scope, text};

use super::*;
use crate::diagnose::{allow, pods};

pub const FINDERS: &[Finder] = &[BY_RULE, Finder::stops(Stage::InsidePod, find)];

pub const BY_RULE: Finder = Finder::stops(Stage::Netfilter, stopped_by_rule);

/// For a SYN that never left its pod.
pub const IN_CLIENT: Finder = Finder::stops(Stage::InsidePod, in_client);

fn is_in_client(case: &Case) -> bool {
    case.assessment.in_pod.as_ref().is_some_and(|pod| pod.scope == Scope::ClientPod)
}

fn stopped_by_rule(case: &Case) -> Option<Cause> {
    let Names { protocol, request, .. } = case.names();
    let dropped = case.netfilter_drop().filter(|dropped| !dropped.is_on_node())?;
    let pod = case.in_pod()?;
    let (verdict, dropped) = (pod.verdict.as_ref()?, pod.packet_drop().unwrap_or(dropped));
    let is_reject = verdict.summary().is_some_and(|rule| rule.action == Action::Reject);
    let (code, verb) =
        if is_reject { (CauseCode::FirewallReject, "rejects") } else { (CauseCode::FirewallDrop, "drops") };
    let (packet, rule) = (dropped.packet_name(), verdict.name());
    let summary = match is_in_client(case) {
        true => format!("Inside the client, {}, {rule} {verb} the {packet}.", pods::client_name(case)),
        false => format!("The {request} reaches {}. Inside the pod, {rule} {verb} the {packet}.", case.target_name()),
    };
    let mut fix: Fix = allow::in_pod(&pod, dropped, verdict).into();
    fix.summary = format!(
        "Allow {protocol} port {} in whatever writes the pod's rules, such as an init container or a VPN sidecar.",
        pod.target().port
    );
    let cause = Cause::new(code, Certainty::Inferred, summary).at(dropped).because(verdict.trail_evidence(&packet));
    Some(cause.because("Of the pod's rules, only this one fits that drop.").fix(inside(case, fix)))
}

fn find(case: &Case) -> Option<Cause> {
    // A pod that has been deleted since has no routes left, which says nothing of the time before.
    let pod = case.in_pod().filter(|_| pods::wiring(case).is_some())?;
    let cause = reverse_path_filter::find(&pod).or_else(|| no_route::refused_by_routing(&pod));
    let finders = [neighbour_table_full::find, neighbour_unreachable::for_reply, tc_drop::find];
    let cause = cause.or_else(|| pod.packet_drop().and_then(|_| finders.iter().find_map(|find| find(&pod))));
    let for_unsent_reply = || no_route::for_reply(&pod).or_else(|| neighbour_unreachable::for_unsent_reply(&pod));
    Some(retell(case, cause.or_else(|| (!is_in_client(case)).then(for_unsent_reply)?)?))
}

fn in_client(case: &Case) -> Option<Cause> {
    let pod = case.in_pod()?;
    // A packet socket's copy of a SYN is freed with no reason too.
    let dropped = pod.packet_drop().filter(|it| it.reason() != "NOT_SPECIFIED" || pod.transmission.dnat.is_some())?;
    if pod.netfilter_drop().is_some() {
        return stopped_by_rule(case).or_else(|| Some(stopped_by_some_rule(case, &pod, dropped)));
    }
    if pod.transmission.dnat.is_some_and(|to| pod.is_local(to.ip) == Some(true)) {
        return matches!(dropped.reason(), "NO_SOCKET" | "NOT_SPECIFIED").then(|| reset::redirected(case))?;
    }
    let finders = [neighbour_table_full::find, neighbour_unreachable::for_request, tc_drop::find, kernel_drop::find];
    Some(retell(case, finders.iter().find_map(|find| find(&pod))?))
}

fn stopped_by_some_rule(case: &Case, pod: &Case, dropped: PacketDrop) -> Cause {
    let request = case.names().request;
    let summary =
        format!("Inside the client, {}, the pod's own firewall stops the {request}.", pods::client_name(case));
    let cause = Cause::new(CauseCode::FirewallDrop, Certainty::Inferred, summary).at(dropped);
    let candidates = pod.suspects.names().into_iter().map(|name| format!("It may have been {name}."));
    cause.because("Netfilter dropped it before it left the pod.").also(candidates).fix(firewall::pod_fix(case, dropped))
}

/// Says that a cause which was found [inside a pod](Case::in_pod) is about that pod.
pub fn retell(case: &Case, mut cause: Cause) -> Cause {
    let pod = if is_in_client(case) { format!("the client, {}", pods::client_name(case)) } else { case.target_name() };
    cause.summary = format!("Inside {pod}: {}", cause.summary);
    cause.fix.summary = format!("In the pod: {}", cause.fix.summary);
    Cause { fix: inside(case, cause.fix), ..cause }
}

/// Has the fix's commands run in the pod's network namespace.
pub fn inside(case: &Case, fix: Fix) -> Fix {
    let wiring = pods::wiring(case);
    let enter = |command: Option<String>| {
        Some(format!("nsenter --net={} sh -c {}", text::word(&wiring?.path), text::word(&command?)))
    };
    let (command, undo) = (enter(fix.command), enter(fix.undo));
    let persistence = command.as_ref().map(|_| "Run it on this node. It lasts until the pod is replaced.".into());
    Fix { summary: fix.summary, command, undo, persistence }
}
