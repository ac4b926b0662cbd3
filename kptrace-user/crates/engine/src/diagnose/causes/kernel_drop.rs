//! Whatever no other cause explains, in the kernel's own terms.

use super::*;
use crate::diagnose::words;

/// Drop reasons by the start of their names: what they mean, and where to look.
const MEANINGS: [(&str, &str, &str); 14] = [
    ("QDISC_", "the device's queue discipline dropped it", "Look at tc -s qdisc show for a full or lossy queue."),
    (
        "CPU_BACKLOG",
        "a CPU's input queue was full",
        "Raise net.core.netdev_max_backlog, and look for what floods the node.",
    ),
    ("FULL_RING", "the device's ring was full", "Check the program that reads that device."),
    ("DEV_READY", "the device was not ready", "Check that the device is up and has a carrier."),
    (
        "IP_INHDR",
        "its IP header was invalid or its TTL ran out",
        "Look for a routing loop, or a client with a small TTL.",
    ),
    (
        "IP_LOCAL_SOURCE",
        "the route back to its source is a local one",
        "Look at ip route show table all for a local route that covers the source.",
    ),
    (
        "IP_INVALID_",
        "an address in it is not allowed there",
        "Check the addresses that the client and any DNAT rule use.",
    ),
    (
        "IP_LOCALNET",
        "a loopback address cannot be routed",
        "Translate to another address, or set route_localnet for the device.",
    ),
    (
        "OTHERHOST",
        "it was sent to another machine's MAC address",
        "Clear the sender's stale ARP or forwarding entry for this node.",
    ),
    ("PKT_TOO_BIG", "it was larger than the next device's MTU", "Compare the MTUs along the path."),
    ("XFRM_", "an IPsec policy forbids it", "Look at ip xfrm policy."),
    (
        "SOCKET_FILTER",
        "a socket or cgroup filter refused it",
        "Look at bpftool cgroup tree, and at IPAddressDeny in the server's systemd unit.",
    ),
    (
        "BPF_CGROUP_",
        "a cgroup's BPF program refused it",
        "Look at bpftool cgroup tree, and at IPAddressDeny in the server's systemd unit.",
    ),
    ("TCP_MD5", "its TCP MD5 signature was missing or wrong", "Give both ends the same key."),
];

pub const FINDERS: &[Finder] = &[Finder::describes(Stage::End, find)];

fn find(case: &Case) -> Option<Cause> {
    if case.is_answered() {
        return None;
    }
    let Some(dropped) = case.packet_drop() else {
        let reply = case.transmission.reply_packet().filter(|_| case.transmission.is_replied)?;
        let summary =
            format!("The SYN for {} was refused ({reply}), and kptrace could not see why.", case.target_name());
        return Some(
            Cause::new(CauseCode::KernelDrop, Certainty::Inferred, summary)
                .because("No drop was seen.")
                .fix(Fix::new("Compare nstat before and after a try.")),
        );
    };
    let known = MEANINGS.iter().find(|(prefix, ..)| dropped.reason().starts_with(prefix));
    let meaning = match (known, dropped.reason()) {
        (Some((_, meaning, _)), _) => format!(": {meaning}"),
        (None, "NOT_SPECIFIED") => ", and gave no reason".into(),
        (None, reason) => format!(", for the reason \"{}\"", reason.to_lowercase().replace('_', " ")),
    };
    let place = if dropped.is_on_node() { "" } else { " in the pod" };
    let device = dropped.seen.event.input.as_ref().map(|device| format!(" at {}", device.name)).unwrap_or_default();
    let summary = format!("The kernel dropped the {}{device}{place}{meaning}.", dropped.packet_name());
    let advice =
        known.map_or("Compare nstat before and after a try: the counter that rises says more.", |(.., advice)| advice);
    Some(
        Cause::new(CauseCode::KernelDrop, Certainty::Observed, summary)
            .at(dropped)
            .also(words::drop_evidence(case, dropped))
            .fix(Fix::new(advice)),
    )
}
