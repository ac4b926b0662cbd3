use crate::diagnose::words;
use model::text;

use super::*;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Bridge, find)];

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    if case.transmission.dnat?.ip != case.client().ip || case.server().is_some() || !case.transmission.reply.is_empty()
    {
        return None;
    }
    let port =
        case.link(case.transmission.request.inputs().next()?.index).filter(|link| link.hairpin == Some(false))?;
    let summary = format!(
        "The Service sent this pod's {request} back to the pod itself, but hairpin mode is off on its bridge port {}, so the bridge discards it.",
        port.name
    );
    let set = |state| format!("ip link set dev {} type bridge_slave hairpin {state}", text::word(&port.name));
    let fix = Fix::new(
        "Turn hairpin mode on for this port, and set hairpinMode in the CNI's bridge configuration for new pods.",
    )
    .command(set("on"), set("off"))
    .lasting("Lasts as long as this pod.");
    let cause = Cause::new(CauseCode::HairpinOff, Certainty::Observed, summary)
        .because(format!("The {request} came in by {}, and never left by it.", port.name));
    Some(cause.also(case.packet_drop().and_then(|dropped| words::drop_evidence(case, dropped))).fix(fix))
}
