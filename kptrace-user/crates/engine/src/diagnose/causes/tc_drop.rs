use crate::diagnose::words;
use model::{facts::node::Classifier, text};

use super::*;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::TrafficControl, find)];

fn find(case: &Case) -> Option<Cause> {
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
    let is_the_cnis = |classifier: &Classifier| {
        classifier.program.as_ref().is_some_and(|program| program.starts_with("cil_") || program.starts_with("cali"))
    };
    let fix = match suspects[..] {
        _ if suspects.iter().any(|suspect| is_the_cnis(suspect)) => Fix::new("That is the CNI's own program, so look at its network policies, and leave it attached."),
        [Classifier { preference: Some(preference), .. }] => Fix::new("Find what attached the filter, and change it there. If nothing needs it, delete it; that cannot be undone.")
            .command(format!("tc filter del dev {} {side} pref {preference}", text::word(device)), None)
            .lasting("Lasts until whatever attached the filter attaches it again."),
        _ => Fix::new(format!("Find what attached it, and change it there: bpftool net show dev {0}; tc -s filter show dev {0} {side}", text::word(device))),
    };
    let several = (suspects.len() > 1)
        .then(|| format!("It is one of these: {}.", text::list(suspects.iter().map(|suspect| name(suspect)))));
    let cause = Cause::new(CauseCode::TcDrop, Certainty::observed_if(is_named), summary)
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
