//! The faults of a VXLAN device that knows its peers or itself wrongly.

use model::{
    event::Place,
    facts::{cluster::Node, node::Link},
    report::Outcome,
    text,
};

use super::*;
use crate::diagnose::words;

pub const FINDERS: &[Finder] = &[
    Finder::stops(Stage::Routing, source_gone),
    Finder::stops(Stage::NextHop, no_peer),
    Finder::stops(Stage::BeyondNode, wrong_peer),
];

const RESTART: &str = "Restart the CNI's agent on this node, which keeps those entries.";

/// A packet that a VXLAN device was given, and dropped before it had wrapped it.
pub fn dropped_by_device<'a>(case: &Case<'a>) -> Option<(PacketDrop<'a>, &'a Link)> {
    let dropped = case.non_netfilter_drop().filter(|dropped| dropped.seen.tunnel.is_none())?;
    let device = dropped.before.filter(|before| before.place == Place::Sent)?.output.as_ref()?;
    Some((dropped, case.link(device.index).filter(|link| link.is_kind("vxlan"))?))
}

fn source_gone(case: &Case) -> Option<Cause> {
    let (dropped, device) = dropped_by_device(case)?;
    let source = device.tunnel_source.filter(|ip| !ip.is_unspecified() && case.is_local(*ip) == Some(false))?;
    let summary = format!(
        "{} sends from {source}, which is no longer an address of this node, so there is no route for the tunnel packet that would carry the {}.",
        device.name, dropped.seen.packet
    );
    let fix = Fix::new(format!(
        "Give this node {source} again. If its address has changed for good, delete {} and restart the CNI's agent.",
        device.name
    ));
    Some(
        Cause::new(CauseCode::NoRoute, Certainty::Observed, summary)
            .at(dropped)
            .also(words::drop_evidence(case, dropped))
            .fix(fix),
    )
}

fn no_peer(case: &Case) -> Option<Cause> {
    let (dropped, device) = dropped_by_device(case)?;
    let function = || case.lenient_with_old_recordings().facts.function(dropped.drop.location).known();
    let is_named = ["NO_TX_TARGET", "VXLAN_NO_REMOTE"].contains(&dropped.reason());
    if !(is_named || dropped.reason() == "NOT_SPECIFIED" && function()? == "vxlan_xmit") {
        return None;
    }
    let peer = if dropped.direction() == Direction::Request { case.far_node() } else { "the client's node".into() };
    let summary =
        format!("{} has no forwarding entry for {peer}, so it drops the {}.", device.name, dropped.seen.packet);
    let cause = Cause::new(CauseCode::WrongTunnelPeer, Certainty::observed_if(is_named), summary).at(dropped);
    Some(cause.also(words::drop_evidence(case, dropped)).fix(see_entries(&device.name)))
}

fn wrong_peer(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let last = case
        .transmission
        .request
        .last()
        .filter(|_| case.assessment.outcome == Outcome::Unanswered && case.transmission.reply.is_empty())?;
    let (peer, owner) = (last.tunnel?.outer.tuple.destination.ip, case.pod()?.node?);
    let nodes = case.lenient_with_old_recordings().facts.unconfirmed().nodes(()).known()?;
    let has_peer = |node: &&Node| node.addresses.contains(&peer);
    // A tunnel may well use an address that its Node does not list, but not another Node's.
    let right = nodes.iter().find(|node| node.name == owner).filter(|node| !has_peer(node))?;
    let (wrong, device) = (nodes.iter().find(has_peer)?, case.transmission.request.outputs().next()?);
    let summary = format!(
        "{} sent the {request} for {} to {peer}, which is {} and not {owner}. Nothing came back.",
        device.name,
        case.target_name(),
        wrong.name
    );
    let addresses = right.addresses.iter().filter(|ip| ip.is_ipv4() == peer.is_ipv4());
    let cause = Cause::new(CauseCode::WrongTunnelPeer, Certainty::Observed, summary);
    Some(cause.because(format!("The Node {owner} has {}.", text::list(addresses))).fix(see_entries(&device.name)))
}

fn see_entries(device: &str) -> Fix {
    Fix::new(format!("{RESTART} To see them: bridge fdb show dev {}", text::word(device)))
}
