use model::{event::Place, text};

use super::*;
use crate::diagnose::words;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Forwarding, find), Finder::stops(Stage::InsidePod, in_pod)];

fn find(case: &Case) -> Option<Cause> {
    let dropped = case.non_netfilter_drop()?;
    let (is_named, stale) = (dropped.reason() == "OTHERHOST", dropped.drop.destination_mac.as_ref());
    let has_just_arrived = dropped.before.is_some_and(|before| before.place == Place::Received);
    // Kernels before 5.17 give no reason. These functions check the frame's address first.
    let is_where_it_is_checked = || {
        let function = case.facts.function(dropped.drop.location).known();
        function.is_some_and(|name| name.starts_with("ip_rcv") || name.starts_with("ip6_rcv"))
    };
    if !(is_named || stale.is_some() && has_just_arrived && is_where_it_is_checked()) {
        return None;
    }
    let device = case.link(dropped.seen.event.input.as_ref()?.index)?;
    let (name, mac) = (text::word(&device.name), device.mac.as_ref().filter(|mac| stale != Some(*mac))?);
    let summary = format!(
        "The {} came in by {} for {}, but that device has {mac}, so the kernel dropped it.",
        dropped.packet_name(),
        device.name,
        stale.map_or("another MAC address".into(), |stale| format!("the MAC address {stale}"))
    );
    let tunnel = case.transmission.last_path().on_node().find_map(|seen| seen.tunnel).filter(|_| device.is_tunnel());
    let advice = match tunnel.map(|tunnel| tunnel.outer.tuple.source.ip) {
        Some(peer) => {
            let mut nodes = case.facts.recent().nodes(()).known().into_iter().flatten();
            let sender = nodes.find(|node| node.addresses.contains(&peer));
            let sender = sender.map_or(format!("the node {peer}"), |node| format!("{} ({peer})", node.name));
            format!(
                "The stale entry is on {sender}. Restart the CNI's agent here, so that it announces {mac}, and then there. To see the entry there: ip neighbour show dev {name}"
            )
        }
        None => {
            format!("The machine that sent it has a stale or static neighbour entry for this node. Make that {mac}.")
        }
    };
    let cause = Cause::new(CauseCode::WrongMac, Certainty::Observed, summary).at(dropped);
    Some(cause.also(words::drop_evidence(case, dropped)).fix(Fix::new(advice)))
}

/// The node's own neighbour entry for the pod is the stale one.
fn in_pod(case: &Case) -> Option<Cause> {
    let dropped = case.packet_drop().filter(|dropped| !dropped.is_on_node() && dropped.reason() == "OTHERHOST")?;
    let (stale, pod) = (dropped.drop.destination_mac.as_ref()?, case.in_pod()?);
    let mac = pod.link(dropped.seen.event.input.as_ref()?.index)?.mac.as_ref().filter(|mac| *mac != stale)?;
    let port = case.link(case.transmission.last_path().on_node().next_back()?.output.as_ref()?.index)?;
    let device = port.master.map_or(Some(port), |bridge| case.link(bridge))?;
    let (packet, ip) = (dropped.packet_name(), dropped.seen.tuple.destination.ip);
    let summary =
        format!("The {packet} for {ip} was sent to the MAC address {stale}, but that pod has {mac}, so it dropped it.");
    // Between two pods of one bridge, the sender is the other pod.
    let is_routed = case.transmission.last_path().on_node().any(|seen| {
        seen.place == Place::Sent && seen.output.as_ref().is_some_and(|output| output.index == device.index)
    });
    let fix = match is_routed {
        true => Fix::new("Delete this node's neighbour entry for the pod, which is static or stale.")
            .command(format!("ip neighbour del {ip} dev {}", text::word(&device.name)), None),
        false => Fix::new(format!("Delete the neighbour entry for {ip} in the pod that sent it.")),
    };
    let cause = Cause::new(CauseCode::WrongMac, Certainty::Observed, summary).at(dropped);
    Some(cause.also(words::drop_evidence(case, dropped)).fix(fix))
}
