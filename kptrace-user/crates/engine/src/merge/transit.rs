//! `lost-in-transit`: a packet left one node, and the next, which was looking, never saw it.

use model::{
    culprit::Culprit,
    event::TunnelKind,
    net::Protocol,
    report::{Cause, CauseCode, Certainty, Fix, Step},
};

use super::{
    chain::Part,
    compose::Blame,
    node_coverage::{NodeId, Nodes, Silence, Timing},
    open_attempts::OpenAttempts,
};

/// What the node that should have got the packet has to say. Without one, no such node is traced.
#[derive(Clone)]
pub enum Finding {
    NeverArrived(NodeId),
    Pending(NodeId),
    /// Why nothing follows from that node's silence, as a sentence.
    Unproven(String),
}

pub fn find(chain: &[&Part], blame: Blame, nodes: &Nodes, open_attempts: &OpenAttempts) -> Option<Finding> {
    let finding = |id: NodeId, silence| match silence {
        Silence::Conclusive => Finding::NeverArrived(id),
        Silence::Pending => Finding::Pending(id),
        Silence::Inconclusive(why) => {
            Finding::Unproven(format!("{} {why}, so its silence proves nothing.", nodes[id].name))
        }
    };
    match blame {
        Blame::AfterLast => {
            let sender = chain.last()?;
            let findings = sender.next_node(nodes).iter().map(|id| {
                let doubt = blindness(sender, *id, nodes, open_attempts);
                finding(*id, doubt.map_or_else(|| nodes[*id].silence_about(sender.last_step), Silence::Inconclusive))
            });
            findings.min_by_key(|finding| match finding {
                Finding::NeverArrived(_) => 0,
                Finding::Pending(_) => 1,
                Finding::Unproven(_) => 2,
            })
        }
        Blame::ReplyTo(index) => {
            let (receiver, sent) = (chain[index], chain[index + 1].last_step);
            // A flow's record is not revised while it works, so the two may tell of different datagrams.
            let count = |part: &Part| part.report.udp.map(|udp| udp.datagrams);
            if count(receiver) != count(chain[index + 1]) {
                let name = &nodes[chain[index + 1].node].name;
                return Some(Finding::Unproven(format!(
                    "{name} has answered this flow before, and has seen no failure of it since."
                )));
            }
            Some(finding(
                receiver.node,
                match receiver.closed_at {
                    Some(closed) if closed < sent.to => {
                        Silence::Inconclusive("had stopped following this attempt".into())
                    }
                    _ => nodes[receiver.node].silence_about(sent),
                },
            ))
        }
        Blame::Nobody | Blame::Node(_) => None,
    }
}

/// Why the node might not report this SYN even if it came.
fn blindness(sender: &Part, id: NodeId, nodes: &Nodes, open_attempts: &OpenAttempts) -> Option<String> {
    let (node, tuple, step) = (&nodes[id], sender.left?, sender.departure()?);
    let Some(coverage) = &node.coverage else {
        return Some(if node.is_talking() { "has not said what it traced" } else { "was not being traced" }.into());
    };
    let port = step.tunnel.filter(|tunnel| tunnel.kind != TunnelKind::Ipip).map(|tunnel| tunnel.destination.port);
    if node.selects_since(sender.report.protocol, tuple).is_none_or(|since| since > sender.last_step.from) {
        Some(format!(
            "was not selecting {}s from {} to {} then",
            sender.report.protocol.request(),
            tuple.source.ip,
            tuple.destination
        ))
    } else if let Some(port) = port.filter(|port| !coverage.tunnel_ports.contains(port)) {
        Some(format!("has no tunnel device on UDP {port}, and does not look into such packets"))
    } else if nodes[sender.node].timing == Timing::Unknown {
        Some(format!("has a clock that could not be compared with {}'s", nodes[sender.node].name))
    } else {
        open_attempts
            .has_seen_arrive(sender)
            .then(|| format!("saw the same {} in another attempt", sender.report.protocol.request()))
    }
}

/// The cause for the last step of `sender`, which `receiver` never saw.
pub fn cause(sender: &Part, receiver: NodeId, is_reply: bool, nodes: &Nodes) -> Option<Cause> {
    let step = sender.report.path.last()?;
    let (protocol, request) = (sender.report.protocol, sender.report.protocol.request());
    let (sender, receiver) = (&nodes[sender.node], &nodes[receiver]);
    let (from, to, carrier) = (&sender.name, &receiver.name, carrier(protocol, step));
    let (subject, packet) = if is_reply { ("The reply", "reply") } else { ("It", request) };
    let lead = if is_reply { format!("{to} sent the {request} on, and {from} answered. ") } else { String::new() };
    let peer = step.tunnel.map(|tunnel| tunnel.destination.ip);
    let stranger = peer.filter(|ip| receiver.coverage.as_ref().is_some_and(|coverage| !coverage.own.contains(ip)));
    let device = step.out_device.as_deref().unwrap_or("a device");
    let way = step.tunnel.map_or(String::new(), |tunnel| {
        format!(", in {} from {} to {}", tunnel.kind, tunnel.source.ip, tunnel.destination.ip)
    });
    let is_measured = sender.timing.min(receiver.timing) == Timing::Measured;
    let summary =
        format!("{lead}{subject} left {from} and never reached {to}: look at what lies between them for {carrier}.");
    let cause = Cause::new(
        CauseCode::LostInTransit,
        Certainty::observed_if(is_measured && step.tunnel.is_some()),
        summary,
    )
    .because(format!("{from} handed the {packet} to {device}{way}."))
    .because(format!("{to} was looking for it and lost no events, yet saw it on no device."))
    .also(
        stranger.map(|ip| {
            format!("{ip} is not an address of {to}. Unless a NAT leads there, the tunnel has the wrong peer.")
        }),
    )
    .also(
        (!is_measured).then(|| {
            "The recordings share no attempt, so only their clocks say that they are of the same time.".into()
        }),
    )
    .also(step.tunnel.is_none().then(|| {
        format!(
            "If WireGuard or IPsec carries it, the outer packet cannot be followed, and {to} may have dropped that."
        )
    }));
    let routing = if step.tunnel.is_none() { ", a missing route or a check of source addresses" } else { "" };
    let fix = Fix::new(format!(
        "Let {carrier} pass from {from} to {to}. Look for a security group, a network firewall, a hypervisor's filter{routing}; \
         then for an XDP program or a network card on {to} that discards it."
    ));
    let cause = Cause { culprit: Some(Culprit::way(from, to)), ..cause };
    Some(if is_reply { cause.on_reply() } else { cause }.fix(fix))
}

/// The packet as the network between the nodes sees it.
fn carrier(protocol: Protocol, step: &Step) -> String {
    match step.tunnel {
        Some(tunnel) if tunnel.kind == TunnelKind::Ipip => "IPIP (IP protocol 4)".into(),
        Some(tunnel) => format!("UDP {}", tunnel.destination.port),
        None => format!("{} from {} to {}", protocol.name(), step.source, step.destination),
    }
}
