use model::text;

use super::*;
use crate::diagnose::words;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Forwarding, find)];

fn find(case: &Case) -> Option<Cause> {
    let dropped = case.non_netfilter_drop().filter(|dropped| dropped.reason() == "OTHERHOST")?;
    let device = case.link(dropped.seen.event.input.as_ref()?.index)?;
    let (name, mac) = (text::word(&device.name), device.mac.as_ref()?);
    let summary = format!(
        "The {} came in by {}, for another MAC address than its {mac}, so the kernel dropped it.",
        dropped.packet_name(),
        device.name
    );
    let tunnel = case.transmission.last_path().on_node().find_map(|seen| seen.tunnel).filter(|_| device.is_tunnel());
    let advice = match tunnel.map(|tunnel| tunnel.outer.tuple) {
        Some(outer) => format!(
            "The stale entry is on the node {}. Restart the CNI's agent here, so that it announces {mac}, and then there. To see the old address there: bridge fdb show dev {name} | grep -w {}",
            outer.source.ip, outer.destination.ip
        ),
        None => {
            format!("The machine that sent it has a stale or static neighbour entry for this node. Make that {mac}.")
        }
    };
    Some(
        Cause::new(CauseCode::WrongMac, Certainty::Observed, summary)
            .at(dropped)
            .also(words::drop_evidence(case, dropped))
            .fix(Fix::new(advice)),
    )
}
