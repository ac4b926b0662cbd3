//! The faults of a node, found inside the endpoint's pod.

use model::{facts::node::Wiring, text};

use super::*;
use crate::diagnose::allow;

pub const FINDERS: &[Finder] =
    &[Finder::stops(Stage::Netfilter, stopped_by_rule), Finder::stops(Stage::InsidePod, find)];

fn stopped_by_rule(case: &Case) -> Option<Cause> {
    let dropped = case.netfilter_drop().filter(|dropped| !dropped.is_on_node())?;
    let pod = case.in_pod()?;
    let (verdict, dropped) = (pod.verdict.as_ref()?, pod.packet_drop().unwrap_or(dropped));
    let is_reject = verdict.summary().is_some_and(|rule| rule.action == model::facts::rules::Action::Reject);
    let (code, verb) =
        if is_reject { (CauseCode::FirewallReject, "rejects") } else { (CauseCode::FirewallDrop, "drops") };
    let packet = dropped.packet_name();
    let summary =
        format!("The SYN reaches {}. Inside the pod, {} {verb} the {packet}.", case.target_name(), verdict.name());
    let mut fix: Fix = allow::in_pod(&pod, dropped, verdict).into();
    fix.summary = format!(
        "Allow TCP port {} in whatever writes the pod's rules, such as an init container or a VPN sidecar.",
        case.target().port
    );
    let cause = Cause::new(code, Certainty::Inferred, summary).at(dropped).because(verdict.trail_evidence(&packet));
    Some(cause.because("Of the pod's rules, only this one fits that drop.").fix(inside(case, fix)))
}

fn find(case: &Case) -> Option<Cause> {
    // A pod that has been deleted since has no routes left, which says nothing of the time before.
    let pod = case.in_pod().filter(|_| wiring(case).is_some())?;
    let finders = [
        reverse_path_filter::find,
        no_route::for_reply,
        no_route::refused_by_routing,
        neighbour_unreachable::for_unsent_reply,
    ];
    let mut cause = finders.iter().find_map(|find| find(&pod))?;
    let of_pod = |text: &str| text.replace("this node", "the pod").replace("This node", "The pod");
    cause.summary = format!("Inside {}: {}", case.target_name(), of_pod(&cause.summary));
    cause.fix.summary = format!("In the pod: {}", of_pod(&cause.fix.summary));
    Some(Cause { fix: inside(case, cause.fix), ..cause })
}

/// Has the fix's commands run in the pod's network namespace.
pub fn inside(case: &Case, fix: Fix) -> Fix {
    let wiring = wiring(case);
    let enter = |command: Option<String>| {
        Some(format!("nsenter --net={} sh -c {}", text::word(&wiring?.path), text::word(&command?)))
    };
    let (command, undo) = (enter(fix.command), enter(fix.undo));
    let persistence = command.as_ref().map(|_| "Run it on this node. It lasts until the pod is replaced.".into());
    Fix { summary: fix.summary, command, undo, persistence }
}

fn wiring<'a>(case: &Case<'a>) -> Option<&'a Wiring> {
    let (namespace, ..) = case.assessment.in_pod.as_ref()?;
    case.facts.wiring(*namespace).known()?.as_ref()
}
