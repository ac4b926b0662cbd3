use crate::diagnose::{pods, unseen};
use model::{
    event::{PacketEvent, Place, TunnelKind, Verdict},
    report::{ExpectsReply, Scope},
};

use super::*;
use crate::diagnose::words;

pub const FINDERS: &[Finder] = &[Finder::describes(Stage::End, find)];

fn find(case: &Case) -> Option<Cause> {
    let Names { protocol, request, .. } = case.names();
    if !case.is_unanswered() {
        return None;
    }
    let last = case.transmission.last_path().last()?;
    let (summary, fix) = match (&last.place, case.server()) {
        (Place::Entered(hook), _) => {
            let is_queued = case.transmission.hits.iter().any(|hit| hit.verdict == Verdict::Queue);
            let taker = if is_queued {
                "a rule queued it to a program, which gave no verdict"
            } else {
                "something there took it, as an NFQUEUE's reader or IPVS does"
            };
            (
                format!("The {} entered the {hook} hook and never came out: {taker}.", last.packet),
                Fix::new("Check the programs in /proc/net/netfilter/nfnetlink_queue, and ipvsadm -Ln."),
            )
        }
        (_, Some((scope, _))) if case.transmission.reply.is_empty() => {
            let place = if scope == Scope::Node { format!("this node's {protocol}") } else { case.target_name() };
            (
                format!("The {request} reached {place}, which sent no answer."),
                Fix::new(
                    "Check there that the client can be routed to and answers ARP, and what nstat counts while you try.",
                ),
            )
        }
        (Place::Sent, _) if !last.packet.is_reply() => left(case, last.event),
        _ if unseen::has_vanished(case) && case.transmission.reply.is_empty() => (
            format!(
                "The {request} arrived, and has neither left this node nor been dropped. Without netfilter programs, \
             its way in between cannot be seen."
            ),
            Fix::new(
                "Look for a next hop that does not answer ARP (ip neigh), a full accept queue (ss -lnt), or an NFQUEUE.",
            ),
        ),
        _ => (
            format!(
                "The {} was last seen on {}, and was neither passed on nor dropped.",
                last.packet,
                last.event.input.as_ref().or(last.output.as_ref()).map_or("this node", |device| &device.name)
            ),
            Fix::new(
                "Look for what takes packets without a trace there: a tc or XDP redirect, Open vSwitch, or IPsec.",
            ),
        ),
    };
    let evidence = match case.assessment.skips > 0 || unseen::ends_after_postrouting(case) {
        true => "No drop was seen on this node, but the tracepoints missed a packet that netfilter's programs saw.",
        false if case.sees_hooks() => "No drop was seen on this node, and no events were lost.",
        // Without hooks, nothing shows a tracepoint that was skipped.
        false => "No drop was seen on this node, and no loss of events was counted.",
    };
    // That a flow has had replies does not prove that this datagram needs one.
    let is_sure = !unseen::ends_after_postrouting(case) && case.expects_reply() != Some(ExpectsReply::EarlierReply);
    let cause = Cause::new(CauseCode::NoReply, Certainty::observed_if(is_sure), summary)
        .because(evidence)
        .also(words::why_reply_is_expected(case));
    Some(if last.packet.is_reply() { cause.on_reply() } else { cause }.fix(fix))
}

fn left(case: &Case, last: &PacketEvent) -> (String, Fix) {
    let request = case.names().request;
    let (target, node) = (case.target_name(), case.far_node());
    let first = case.transmission.request.outputs().next();
    let name =
        |device: Option<&model::event::Device>| device.map_or("a device".into(), |device| device.name.to_string());
    let (way, between) = match last.tunnel {
        Some(tunnel) => {
            let peer = tunnel.outer.tuple.destination;
            let carrier = if tunnel.kind == TunnelKind::Ipip {
                "IPIP (IP protocol 4)".into()
            } else {
                format!("UDP port {}", peer.port)
            };
            (
                format!("by {}, in {} over {} to {}", name(first), tunnel.kind, name(last.output.as_ref()), peer.ip),
                format!("whatever lies between the nodes must pass {carrier} both ways"),
            )
        }
        None if first.and_then(|device| case.link(device.index)).is_some_and(|link| link.is_tunnel()) => (
            format!("by the tunnel {}, whose outer packets cannot be followed", name(first)),
            "check that tunnel's peers and its UDP port".into(),
        ),
        None => (format!("by {}", name(first)), "look at the routers and filters between the two".into()),
    };
    let summary = format!("The {request} for {target} left this node {way}, and nothing came back.");
    if node == *case.node_name() || pods::target_device(case).is_some() || is_on_pods_bridge(case) {
        let advice = format!(
            "The pod is on this node, and did not get the {request}. Check that it still runs with this address, and that the route and the neighbour entry for it lead to its device."
        );
        return (summary, Fix::new(advice));
    }
    (
        summary,
        Fix::new(format!("Run this on {node}. If it sees no {request}, {between}."))
            .command(case.watch_command(), None),
    )
}

/// A bridge with no port for the frame sends it nowhere.
fn is_on_pods_bridge(case: &Case) -> bool {
    let Some(last) = case.transmission.request.outputs().last() else { return false };
    let mut ports = case.links().into_iter().flatten().filter(|link| link.master == Some(last.index)).peekable();
    ports.peek().is_some() && ports.all(|port| port.leads_to_pod())
}
