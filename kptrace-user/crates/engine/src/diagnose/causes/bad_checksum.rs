use crate::diagnose::words;
use model::text;

use super::*;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Checksum, find)];

fn find(case: &Case) -> Option<Cause> {
    let dropped =
        case.packet_drop().filter(|dropped| matches!(dropped.reason(), "UDP_CSUM" | "TCP_CSUM" | "IP_CSUM"))?;
    let sender = dropped.seen.outermost().source.ip;
    let layer = dropped.reason().trim_end_matches("_CSUM");
    let summary = format!(
        "The {} came from {sender} with a bad {layer} checksum, so the kernel dropped it.",
        dropped.packet_name()
    );
    // Nodes of one cluster give their tunnel the same name.
    let port = dropped.seen.tunnel.map(|tunnel| tunnel.outer.tuple.destination.port);
    let fix = match case.links().and_then(|links| links.iter().find(|link| port.is_some() && link.tunnel_port == port))
    {
        Some(tunnel) => {
            let offload = |state| format!("ethtool -K {} tx-checksum-ip-generic {state}", text::word(&tunnel.name));
            Fix::new(format!(
                "Turn off transmit checksum offload on the sender's tunnel device. Run this on {sender}, not here."
            ))
            .command(offload("off"), offload("on"))
            .lasting("Lasts until the device is made again, as at a reboot.")
        }
        None => Fix::new(format!(
            "Turn off transmit checksum offload on {sender}'s outgoing device (ethtool -K DEVICE tx off). \
             If that does not help, something on the way rewrites packets and not their checksums."
        )),
    };
    Some(
        Cause::new(CauseCode::BadChecksum, Certainty::Observed, summary)
            .at(dropped)
            .also(words::drop_evidence(case, dropped))
            .fix(fix),
    )
}
