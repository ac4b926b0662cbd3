use model::{facts::node::Classifier, text};
use rules::owner::{self, Program};

use super::*;
use crate::diagnose::words;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::TrafficControl, find)];

pub fn find(case: &Case) -> Option<Cause> {
    let dropped = case.packet_drop()?;
    let is_named = dropped.reason().starts_with("TC_");
    let is_ingress = match dropped.seen.reason {
        Some("TC_INGRESS") => true,
        Some("TC_EGRESS") => false,
        Some(_) if is_named => dropped.before.is_some_and(|before| before.place == model::event::Place::Received),
        Some(_) => return None,
        // These functions run a device's filters, and drop for other reasons too.
        None => match case.facts.function(dropped.drop.location).known()?.as_str() {
            "__netif_receive_skb_core" | "sch_handle_ingress" => true,
            "__dev_queue_xmit" | "sch_handle_egress" => false,
            _ => return None,
        },
    };
    let (side, device) = (if is_ingress { "ingress" } else { "egress" }, dropped.device_name());
    let attached = dropped
        .seen
        .event
        .input
        .as_ref()
        .filter(|_| dropped.is_on_node())
        .and_then(|device| case.facts.classifiers(device.index).known());
    let suspects: Vec<&Classifier> =
        attached.into_iter().flatten().filter(|classifier| classifier.is_ingress == is_ingress).collect();
    if !is_named && suspects.is_empty() {
        return None;
    }
    let culprit = match suspects[..] {
        [only] => format!("The {}", name(only)),
        _ => "A tc filter or tcx program".into(),
    };
    let place = if dropped.is_on_node() { device.into() } else { format!("the pod's {device}") };
    let summary = format!("{culprit} on the {side} of {place} drops the {}.", dropped.packet_name());
    // A program's id follows its name.
    let whose = |classifier: &Classifier| owner::program(classifier.program.as_deref()?.split(' ').next()?, device);
    let link = || case.link(dropped.seen.event.input.as_ref()?.index);
    let agent = match suspects[..] {
        [only] if let Some(Program::PolicyAgent(agent)) = whose(only) => {
            Some((agent.into(), Certainty::observed_if(is_named)))
        }
        // Little but a policy agent puts an eBPF program on a pod's own device.
        [only @ Classifier { program: Some(program), .. }]
            if whose(only).is_none() && link().is_some_and(|link| link.leads_to_pod() && !case.is_in_pod) =>
        {
            Some((format!("what seems to be the CNI's program {program}"), Certainty::Inferred))
        }
        _ => None,
    };
    if let Some((agent, certainty)) = agent {
        return Some(network_policy::tell(case, dropped, &agent, certainty, Some(summary)));
    }
    let fix = match suspects[..] {
        _ if suspects.iter().any(|suspect| whose(suspect).is_some()) => Fix::new("That is the CNI's own program, so look at its network policies, and leave it attached."),
        // An eBPF program may enforce a policy, and cannot be attached again by hand.
        [Classifier { preference: Some(preference), program: None, .. }] => Fix::new("Find what attached the filter, and change it there. If nothing needs it, delete it; that cannot be undone.")
            .command(format!("tc filter del dev {} {side} pref {preference}", text::word(device)), None)
            .lasting("Lasts until whatever attached the filter attaches it again."),
        _ => Fix::new(format!("Find what attached it, and change it there: bpftool net show dev {0}; tc -s filter show dev {0} {side}", text::word(device))),
    };
    let several = (suspects.len() > 1)
        .then(|| format!("It is one of these: {}.", text::list(suspects.iter().map(|suspect| name(suspect)))));
    // A program that is not known may be a policy agent's.
    let is_sure = is_named && (attached.is_some() || !dropped.is_on_node());
    let cause = Cause::new(CauseCode::TcDrop, Certainty::observed_if(is_sure), summary)
        .at(dropped)
        .also(words::drop_evidence(case, dropped))
        .also(several);
    Some(cause.also(is_ingress.then(|| "tcpdump sees a packet before tc does, and netfilter after.".into())).fix(fix))
}

fn name(classifier: &Classifier) -> String {
    match (&classifier.program, classifier.preference) {
        (Some(program), None) => format!("tcx program {program}"),
        (Some(program), Some(preference)) => format!("tc program {program} (pref {preference})"),
        (None, preference) => format!("tc {} filter (pref {})", classifier.kind, preference.unwrap_or(0)),
    }
}
