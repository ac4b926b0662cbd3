//! Things that look like evidence and prove nothing.

use model::{facts::cluster::Role, net::Hook, report::Cause, text};

use crate::diagnose::{case::Case, ipvs};

pub fn listener_bypassed(case: &Case) -> Option<String> {
    let target = case.transmission.dnat.filter(|_| case.is_for_node())?;
    let listener = case.listener(case.start.namespace, case.destination())?;
    if listener.takes(target) && case.is_local(target.ip)? {
        return None;
    }
    let (owner, port) = (case.owner_name(listener.socket), case.destination().port);
    let translator = if ipvs::balancer(case).is_some() { "IPVS" } else { "DNAT" };
    Some(match case.facts.owner(listener.socket).known().map(|owner| owner.process.as_str()) {
        Some("kube-proxy") => {
            format!("{owner} listens on {port}, but only to reserve the port: it is not in the path.")
        }
        _ => format!("{owner} listens on {port}, but {translator} comes first, so it never gets this traffic."),
    })
}

pub fn input_rule_irrelevant(case: &Case) -> Option<String> {
    let request = case.names().request;
    let target = case.transmission.dnat.filter(|_| case.is_for_node() && !case.transmission.is_client_local)?;
    let port = case.destination().port;
    if case.has_passed(Hook::Input) || ipvs::balancer(case).is_some() || case.is_local(target.ip)? {
        return None;
    }
    let rules = case.facts.input_rules((case.family(), port)).known()?;
    let first = rules.first()?;
    Some(format!(
        "Rule {} of {} names port {port}, but has no effect on this traffic: DNAT comes first, and the {request} then goes through FORWARD, not INPUT.",
        first.position, first.chain
    ))
}

pub fn other_ports_forwarded(case: &Case, cause: &Cause) -> Option<String> {
    if cause.hook != Some(Hook::Forward) {
        return None;
    }
    let mut ports = Vec::new();
    for backend in case.facts.backends(case.family()).known()? {
        ports.extend(rules::owner::published_ports(case, *backend, case.family()));
    }
    ports.sort();
    ports.dedup();
    (!ports.is_empty() && !ports.contains(&case.destination().port)).then(|| {
        format!("That Docker's published port {} may work proves nothing: Docker writes its own accept rules in FORWARD, for its containers alone.", text::list(ports))
    })
}

pub fn local_client(case: &Case) -> Option<String> {
    let is_node_port = case.intent.as_ref().is_some_and(|intent| intent.role == Role::NodePort);
    (is_node_port && case.transmission.is_client_local && case.is_answered())
        .then(|| "A connection from the node itself skips PREROUTING and FORWARD, so it proves nothing about outside clients.".into())
}
