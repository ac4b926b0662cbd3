//! A Service's SYN failed where another program stands in for kube-proxy, so no rule is to blame for lacking.

use model::text;

use super::*;
use crate::diagnose::words;

pub const FINDERS: &[Finder] = &[Finder::describes(Stage::OtherProxy, find)];

fn find(case: &Case) -> Option<Cause> {
    let intent = case.intent.as_ref().filter(|intent| intent.wants_translation())?;
    // A firewall's verdict is true whoever translates, and so is what follows a translation that was seen.
    if case.may_have_worked() || case.transmission.dnat.is_some() || case.netfilter_drop().is_some() {
        return None;
    }
    let (blind_spot, advice) = match intent.proxy_name().filter(|_| case.entry().is_none()) {
        Some(name) => (
            format!(
                "its label service.kubernetes.io/service-proxy-name leaves it to {name}, so kube-proxy writes no rules for it"
            ),
            format!(
                "Check that {name} runs on this node, and ask it. Without that label, kube-proxy would serve the Service."
            ),
        ),
        None => case.other_proxy().map(|proxy| (proxy.blind_spot(), proxy.advice.into()))?,
    };
    let seen = match (case.transmission.reply_packet(), case.packet_drop()) {
        (Some(reply), _) => format!("The client was sent a {reply}, and no translation was seen."),
        (None, Some(dropped)) => words::drop_evidence(case, dropped)?,
        (None, None) => "No reply left this node. With direct server return, another node may have sent one.".into(),
    };
    let summary = format!("No answer from {} was seen. {}.", intent.service.name, text::capitalized(&blind_spot));
    Some(Cause::new(CauseCode::ProxyNotVisible, Certainty::Inferred, summary).because(seen).fix(Fix::new(advice)))
}
