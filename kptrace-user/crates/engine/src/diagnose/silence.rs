//! What to say when no SYN arrives.

use std::time::Duration;

use model::{
    facts::{Facts, cluster::PortKind},
    report::{Setup, StatusEvent},
    text,
};

const MAX_PORTS: usize = 8;

pub fn silence(setup: &Setup, waited: Duration, facts: Facts) -> StatusEvent {
    let mut hints = vec![format!(
        "Only this is selected: {}. A ClusterIP or a pod has ports of its own, which --service NAMESPACE/NAME and --port N select.",
        setup.selection
    )];
    let is_followed = |name: &str| setup.protocols.iter().any(|protocol| protocol.name() == name);
    let followed = Vec::from_iter(setup.protocols.iter().map(|protocol| protocol.name())).join(" or ");
    for &port in setup.ports.iter().take(MAX_PORTS) {
        let uses = facts.port_uses(port).known().map_or(&[][..], Vec::as_slice);
        let node_ports = || uses.iter().filter(|used| used.kind == PortKind::NodePort);
        if let Some(other) = node_ports().next().filter(|_| node_ports().all(|used| !is_followed(&used.protocol))) {
            hints.push(format!(
                "Port {port} is a {} NodePort of {}, and only {followed} is followed.",
                other.protocol, other.service
            ));
        } else if node_ports().next().is_none() && !is_followed("UDP") && facts.is_udp_only(port).known() == Some(&true)
        {
            hints.push(format!("Only a UDP socket has port {port} on this node, and only {followed} is followed."));
        }
        if let Some(&count) = facts.established(port).known().filter(|count| **count > 0 && is_followed("TCP")) {
            hints.push(format!(
                "Port {port} has {} and no new ones. Those are reported only if they stall or are reset.",
                text::count(count, "established connection")
            ));
        }
    }
    for link in facts.links(()).known().into_iter().flatten() {
        if let Some(program) = &link.xdp_program {
            hints.push(format!(
                "{} has an XDP program ({program}), which can drop a packet before any probe sees it.",
                link.name
            ));
        }
    }
    hints.push(
        "If a client did try, its packet was lost before this node's stack: to a firewall or security group \
         upstream, a wrong address, ARP that went unanswered, or an XDP program."
            .into(),
    );
    let summary = format!(
        "no {} for {} in {:.0} s, though the probes were alive",
        setup.requests(),
        setup.selection,
        waited.as_secs_f32()
    );
    StatusEvent::Silence { summary, hints }
}
