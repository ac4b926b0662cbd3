//! `queue-drop`, `socket-filter` and `kernel-drop`: what the kernel's reason alone tells.

use super::*;
use crate::diagnose::{drop_reasons, words};

pub const FINDERS: &[Finder] = &[Finder::describes(Stage::End, find)];

pub fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    if case.is_answered() {
        return None;
    }
    let Some(dropped) = case.packet_drop() else {
        let reply = case.transmission.reply_packet().filter(|_| case.transmission.is_replied)?;
        let summary =
            format!("The {request} for {} was refused ({reply}), and kptrace could not see why.", case.target_name());
        return Some(
            Cause::new(CauseCode::KernelDrop, Certainty::Inferred, summary)
                .because("No drop was seen.")
                .fix(Fix::new("Compare nstat before and after a try.")),
        );
    };
    let known = drop_reasons::meaning(dropped);
    let meaning = match (known, dropped.reason()) {
        (Some(meaning), _) => format!(": {}", meaning.words),
        (None, "NOT_SPECIFIED") => ", and gave no reason".into(),
        (None, reason) => format!(", for the reason \"{}\"", reason.to_lowercase().replace('_', " ")),
    };
    let place = if dropped.is_on_node() { "" } else { " in the pod" };
    let device = dropped.seen.event.input.as_ref().map(|device| format!(" at {}", device.name)).unwrap_or_default();
    let summary = format!("The kernel dropped the {}{device}{place}{meaning}.", dropped.packet_name());
    let advice =
        known.map_or("Compare nstat before and after a try: the counter that rises says more.", |it| it.advice);
    Some(
        Cause::new(known.map_or(CauseCode::KernelDrop, |it| it.code), Certainty::Observed, summary)
            .at(dropped)
            .also(words::drop_evidence(case, dropped))
            .fix(Fix::new(advice)),
    )
}
