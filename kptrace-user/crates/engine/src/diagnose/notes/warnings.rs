//! Things that limit a report, or that will bite later.

use model::{
    facts::{other_proxy::Means, rules::Backend},
    net::Family,
    report::{Cause, CauseCode, Outcome},
    text,
};

use crate::{
    attempt::PacketPath,
    diagnose::{case::Case, unseen},
};

pub fn events_lost(case: &Case) -> Option<String> {
    case.assessment.is_lossy.then(|| {
        let what = if case.assessment.outcome == Outcome::Unknown {
            "its fate is unknown"
        } else {
            "its path may have gaps, and no cause is named"
        };
        format!("Not every event of this attempt could be kept, so {what}. A narrower selection helps.")
    })
}

pub fn tracepoint_skipped(case: &Case, cause: Option<&Cause>) -> Option<String> {
    // No reply, and nothing such as ARP to say why the packet has not left.
    let is_unexplained =
        cause.is_some_and(|cause| cause.code == CauseCode::NoReply) && unseen::ends_after_postrouting(case);
    (case.assessment.skips > 0 || is_unexplained).then(|| {
        "Netfilter's programs saw a packet of this attempt, and no tracepoint saw it arrive, leave or be dropped. \
         Some kernels skip a tracepoint while a timer runs, so the path may lack a step."
            .into()
    })
}

pub fn wrong_cluster(case: &Case) -> Option<String> {
    let server = case.facts.services(case.destination()).known()?.wrong_cluster.as_ref()?;
    Some(format!(
        "The API server {server} has no Node with this node's addresses, so its Services are not used. Check --kubeconfig and --context."
    ))
}

/// Without knowledge of Services, any failed SYN may have been for one.
pub fn ebpf_proxy(case: &Case, cause: Option<&Cause>) -> Option<String> {
    let may_be_for_service = case.intent.as_ref().map_or(cause.is_some(), |intent| intent.wants_translation());
    if !may_be_for_service || cause.is_some_and(|cause| cause.code == CauseCode::ProxyNotVisible) {
        return None;
    }
    let proxy = case.other_proxy().filter(|proxy| proxy.means == Means::Ebpf)?;
    Some(format!("{}. {}", text::capitalized(&proxy.blind_spot()), proxy.advice))
}

pub fn two_rule_sets(case: &Case) -> Option<String> {
    let backends = case.facts.backends(case.family()).known()?;
    (backends.len() > 1 && backends.contains(&Backend::IptablesLegacy)).then(|| {
        format!(
            "This node has rules in {}. A packet must pass them all, and each tool lists only its own.",
            text::list(backends)
        )
    })
}

/// Each side sends segments up to the other's MSS, and no larger than its own would be.
pub fn mss_exceeds_mtu(case: &Case) -> Option<String> {
    let last_mss = |path: &PacketPath| path.bare().next_back()?.mss;
    let (request, reply) = (&case.transmission.request, &case.transmission.reply);
    let mss = u32::from(last_mss(request)?.min(last_mss(reply).filter(|_| case.is_answered())?));
    let headers = if case.family() == Family::Ipv4 { 40 } else { 60 };
    let rooms = request.on_node().chain(reply.on_node()).filter_map(|event| {
        let device = event.output.as_ref().filter(|_| event.place == model::event::Place::Sent)?;
        let bare = request.bare().chain(reply.bare()).find(|bare| bare.packet == event.packet)?;
        // The longest headers are kept only in part, and Geneve's options only they can show.
        let least = event.tunnel.map_or(0, |tunnel| tunnel.kind.overhead(tunnel.outer.tuple.source.family()));
        let overhead = (event.headers.len().saturating_sub(bare.headers.len()) as u32).max(least);
        Some((device.mtu.saturating_sub(overhead + headers), device, overhead))
    });
    let (room, device, overhead) = rooms.min_by_key(|(room, ..)| *room).filter(|(room, ..)| *room < mss)?;
    let tunnel = if overhead > 0 { format!(" with the tunnel's {overhead} bytes") } else { String::new() };
    Some(format!(
        "The two ends agreed on an MSS of {mss}, but {} (MTU {}) carries only {room}{tunnel}. Large packets will stall if ICMP \"too big\" errors are blocked.",
        device.name, device.mtu
    ))
}

pub fn earlier_syn_failed(case: &Case) -> Option<String> {
    let earlier = case
        .assessment
        .earlier()
        .iter()
        .find(|transmission| !transmission.is_replied)
        .filter(|_| case.is_answered())?;
    let fate = match earlier.packet_drop() {
        Some(dropped) => format!(
            "was dropped here ({}{})",
            dropped.reason(),
            dropped.hook().map(|hook| format!(" in {hook}")).unwrap_or_default()
        ),
        None => "got no answer".into(),
    };
    Some(format!("An earlier SYN of this attempt {fate}, so the client had to wait and send it again."))
}
