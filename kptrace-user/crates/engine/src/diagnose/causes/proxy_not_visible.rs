//! A Service's SYN failed where eBPF programs stand in for kube-proxy, so no rule is to blame for lacking.

use crate::diagnose::words;
use model::text;

use super::*;

pub const FINDERS: &[Finder] = &[Finder::describes(Stage::EbpfProxy, find)];

fn find(case: &Case) -> Option<Cause> {
    let intent = case.intent.as_ref().filter(|intent| intent.wants_translation())?;
    // A firewall's verdict is true whoever translates, and so is what follows a translation that was seen.
    if case.is_answered() || case.transmission.dnat.is_some() || case.netfilter_drop().is_some() {
        return None;
    }
    let proxy = case.ebpf_proxy()?;
    let seen = match (case.transmission.reply_packet(), case.packet_drop()) {
        (Some(reply), _) => format!("The client was sent a {reply}, and no translation was seen."),
        (None, Some(dropped)) => words::drop_evidence(case, dropped)?,
        (None, None) => "No reply left this node. With direct server return, another node may have sent one.".into(),
    };
    let summary =
        format!("No answer from {} was seen. {}.", intent.service.name, text::capitalized(&proxy.blind_spot()));
    Some(
        Cause::new(CauseCode::ProxyNotVisible, Certainty::Inferred, summary)
            .because(seen)
            .fix(Fix::new(proxy.advice())),
    )
}
