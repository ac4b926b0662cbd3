use model::{
    event::Packet,
    facts::cluster::{OfferedPort, Source},
    net::Protocol,
    report::Service,
    text,
};

use super::*;
use crate::diagnose::{format_1, words};

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::ServiceMatch, find)];

/// The Service that has the destination's address, whatever its ports.
pub fn service_at_address(case: &Case) -> Option<Service> {
    let (ports, source) = offered(case)?;
    Some(Service { name: ports.first()?.service.clone(), port_name: None, source })
}

/// The ports at the destination's address, and how they are known.
pub fn offered<'a>(case: &Case<'a>) -> Option<(Vec<&'a OfferedPort>, Source)> {
    let destination = case.destination();
    let source = case.facts.services(destination).known().map_or(Source::Rules, |lookup| lookup.source);
    let ports = match source {
        _ if destination.ip.is_unspecified() => return None,
        Source::Rules => case.facts.proxy_ports(destination),
        _ => case.facts.ports_at(destination.ip),
    };
    Some((ports.known()?.iter().filter(|offered| !offered.is_node_port).collect(), source))
}

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let destination = case.destination();
    // A node-local DNS cache takes a ClusterIP for itself, on ports of its own choice.
    if case.intent.is_some()
        || case.transmission.dnat.is_some()
        || case.transmission.has_answer()
        || case.is_taken_on_node()
        || format_1::applies(case)
    {
        return None;
    }
    let lookup = case.facts.services(destination).known().filter(|lookup| lookup.source != Source::Rules);
    let ports = offered(case)?.0;
    let (service, port) = (&ports.first()?.service, destination.port);
    // For a datagram, another protocol on that port is `protocol-mismatch`.
    if ports.iter().any(|offered| {
        offered.port == port && (offered.protocol == case.protocol().name() || case.protocol() == Protocol::Udp)
    }) {
        return None;
    }
    let lack = match ports.iter().find(|offered| offered.port == port) {
        Some(other) => format!("whose port {port} is {} only", other.protocol),
        None => format!("which has no port {port}"),
    };
    let is_balancer = ports[0].is_load_balancer;
    // That address may be a node's or another machine's too, with ports of its own.
    if is_balancer
        && (case.is_for_node() || case.may_have_worked() || case.transmission.reply_packet() == Some(Packet::Reset))
    {
        return None;
    }
    let role = if is_balancer { "load balancer" } else { "ClusterIP" };
    let summary =
        format!("{} is the {role} of {service}, {lack}, so no rule translates the {request}.", destination.ip);
    let offered = text::list(ports.iter().map(|offered| format!("{}/{}", offered.port, offered.protocol)));
    let source = if lookup.is_some() { "The Service has" } else { "By kube-proxy's rules, the Service has" };
    let as_target = case
        .facts
        .port_uses(port)
        .known()
        .into_iter()
        .flatten()
        .any(|used| used.service == *service && used.kind != model::facts::cluster::PortKind::Port);
    let fix = Fix::new(format!(
        "Connect to one of the Service's own ports ({offered}), or add this one: kubectl -n {} edit service {}",
        text::word(&service.namespace),
        text::word(&service.name)
    ));
    let cause = Cause::new(
        CauseCode::WrongServicePort,
        Certainty::observed_if(lookup.is_some_and(|it| it.is_live) && !is_balancer),
        summary,
    );
    let cause = case.netfilter_drop().into_iter().fold(cause, Cause::at).because(format!("{source} {offered}."));
    let other_use =
        as_target.then(|| format!("It has {port} as a targetPort or a NodePort, and neither applies to that address."));
    Some(cause.also(other_use).also(words::verdict_evidence(case)).fix(fix))
}
