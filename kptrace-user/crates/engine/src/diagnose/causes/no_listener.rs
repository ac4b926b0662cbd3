use model::{
    event::Packet,
    facts::cluster::{PortKind, Source},
    net::Protocol,
    report::Scope,
};

use super::*;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::LocalDelivery, find)];

fn find(case: &Case) -> Option<Cause> {
    let Names { protocol, request, .. } = case.names();
    if case.intent.is_some() || case.transmission.dnat.is_some() || case.transmission.has_answer() {
        return None;
    }
    let (destination, (Scope::Node, namespace)) = (case.destination(), case.server()?) else { return None };
    let is_turned_away = case.transmission.request.packet_drop().is_some_and(|dropped| dropped.reason() == "NO_SOCKET");
    let Some(listeners) = case.listeners(namespace) else { return in_dump(case) };
    let is_refused = !case.transmission.reply.is_empty() || case.is_predicted();
    if !(is_turned_away || is_refused && case.listener(namespace, destination).is_none()) {
        return None;
    }
    if let Some(listener) = case.listener(namespace, destination) {
        let owner = case.owner_name(listener.socket);
        let summary = format!("No socket took the {request} for {destination}, though {owner} listens there now.");
        let fix = Fix::new(
            "If the process had only just started, try again. Otherwise look for a socket that is bound to one device.",
        );
        let cause = Cause::new(CauseCode::NoListener, Certainty::Inferred, summary);
        return Some(cause.because(format!("The {request} reached the node's {protocol} untranslated.")).fix(fix));
    }
    let port = destination.port;
    let elsewhere = listeners.iter().filter(|listener| listener.address.port == port && !listener.takes(destination));
    let mut evidence: Vec<_> = elsewhere
        .map(|other| format!("{} listens on this port, but only at {}.", case.owner_name(other.socket), other.address))
        .collect();
    let mut advice = format!("Connect to the right port, or start what should listen on {destination}.");
    for used in case.facts.port_uses(port).known().into_iter().flatten().take(4) {
        let role = match used.kind {
            PortKind::NodePort => format!("{} NodePort", used.protocol),
            PortKind::Port => "port, which only its ClusterIP serves".into(),
            PortKind::TargetPort => "targetPort, which only its pods serve".into(),
        };
        evidence.push(format!("{} has {port} as its {role}.", used.service));
        if let Some(node_port) = used.node_port.filter(|node_port| *node_port != port) {
            advice = format!("If you meant {}, connect to its NodePort {node_port}.", used.service);
        }
    }
    let is_known = case.facts.services(destination).known().is_some_and(|lookup| lookup.source != Source::Rules);
    let (claim, doubt) = if is_known {
        ("No Service uses", None)
    } else {
        (
            "No rule translates",
            Some("Services are unknown here, so one may exist that has no rules on this node.".into()),
        )
    };
    let summary = match other_protocol(case) {
        Some((other, instead)) => {
            advice = instead;
            format!("{other}, and no {protocol} socket listens on {destination}.")
        }
        None => format!("{claim} port {port} on this node, and no socket listens on {destination}."),
    };
    let reply = case
        .transmission
        .reply_packet()
        .map(|reply| format!("The node answered with {} {reply}.", if reply == Packet::Reset { "a" } else { "an" }));
    let cause = Cause::new(CauseCode::NoListener, Certainty::Observed, summary)
        .because(format!("The {request} reached the node's {protocol} untranslated."));
    Some(cause.also(reply).also(evidence).also(doubt).fix(Fix::new(advice)))
}

/// A dump does not show sockets, but few processes listen on a NodePort's number.
fn in_dump(case: &Case) -> Option<Cause> {
    let (other, advice) = case.is_predicted().then(|| other_protocol(case))??;
    let cause =
        Cause::new(CauseCode::NoListener, Certainty::Inferred, format!("{other}, so no rule translates a TCP SYN."));
    Some(
        cause
            .because("It is left to the node's own sockets, and refused unless a process listens there.")
            .fix(Fix::new(advice)),
    )
}

/// That a Service has this NodePort for another protocol alone, and what to do.
fn other_protocol(case: &Case) -> Option<(String, String)> {
    let port = case.destination().port;
    let (service, protocol) = match case.facts.port_uses(port).known() {
        Some(uses) => {
            uses.iter().find(|used| used.kind == PortKind::NodePort).map(|used| (&used.service, &used.protocol))
        }
        None => {
            let offered = case.facts.proxy_ports(case.destination()).known()?.iter().find(|it| it.is_node_port);
            offered.map(|offered| (&offered.service, &offered.protocol))
        }
    }?;
    let advice = format!("Send {protocol}, or give {service} a TCP port with the same nodePort.");
    (protocol != "TCP" && case.protocol() == Protocol::Tcp)
        .then(|| (format!("NodePort {port} of {service} is {protocol} only"), advice))
}
