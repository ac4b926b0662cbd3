//! A datagram for a port that its Service has for another protocol alone.

use model::{
    facts::cluster::{OfferedPort, PortKind, Source},
    net::Protocol,
    text,
};

use super::*;
use crate::diagnose::words;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::ServiceMatch, find)];

fn find(case: &Case) -> Option<Cause> {
    let is_left_alone = case.intent.is_none() && case.transmission.dnat.is_none() && !case.transmission.has_answer();
    if case.protocol() != Protocol::Udp || !is_left_alone || case.is_taken_on_node() {
        return None;
    }
    let (OfferedPort { service, protocol, port, is_node_port, is_load_balancer }, source) = other_protocol(case)?;
    let summary = format!(
        "{service} has the {} {port} for {protocol} only, and the client sends UDP. So no rule translates the datagram.",
        if is_node_port { "NodePort" } else { "port" }
    );
    let evidence = match source {
        Source::Rules => format!("kube-proxy's rules have {port}/{protocol} for it, and no {port}/UDP."),
        _ => {
            format!("The Service declares {port}/{protocol}, and no {port}/UDP. A port that names no protocol is TCP.")
        }
    };
    let fix = Fix::new(format!(
        "Give the Service a port with protocol: UDP, or have the client use {protocol}: kubectl -n {} edit service {}",
        text::word(&service.namespace),
        text::word(&service.name)
    ));
    let cause = Cause::new(
        CauseCode::ProtocolMismatch,
        Certainty::observed_if(source == Source::Api && !is_load_balancer),
        summary,
    );
    let cause = case.netfilter_drop().into_iter().fold(cause, Cause::at);
    Some(cause.because(evidence).also(words::verdict_evidence(case)).fix(fix))
}

pub fn service(case: &Case) -> Option<Service> {
    other_protocol(case).map(|(offered, source)| Service { name: offered.service, port_name: None, source })
}

/// The Service's port that has the destination's number, unless one of them is UDP.
pub fn other_protocol(case: &Case) -> Option<(OfferedPort, Source)> {
    let destination = case.destination();
    let (at_address, source) = wrong_service_port::offered(case).unwrap_or((Vec::new(), Source::Rules));
    let mut ports: Vec<_> = at_address.into_iter().filter(|it| it.port == destination.port).cloned().collect();
    if ports.is_empty() && case.is_for_node() {
        ports = node_ports(case)?;
    }
    let is_udp = |offered: &OfferedPort| offered.protocol == Protocol::Udp.name();
    let source = case.facts.services(destination).known().map_or(source, |lookup| lookup.source);
    (!ports.iter().any(is_udp)).then_some((ports.into_iter().next()?, source))
}

fn node_ports(case: &Case) -> Option<Vec<OfferedPort>> {
    let port = case.destination().port;
    let Some(uses) = case.facts.port_uses(port).known() else {
        return Some(
            case.facts.proxy_ports(case.destination()).known()?.iter().filter(|it| it.is_node_port).cloned().collect(),
        );
    };
    let offered = uses.iter().filter(|used| used.kind == PortKind::NodePort).map(|used| OfferedPort {
        service: used.service.clone(),
        protocol: used.protocol.clone(),
        port,
        is_node_port: true,
        is_load_balancer: false,
    });
    Some(offered.collect())
}
