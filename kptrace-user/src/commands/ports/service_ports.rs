//! The Services that have a number as `port` or `targetPort`, neither of which is a port of the node.

use std::collections::BTreeMap;

use kubernetes::Catalog;
use model::{facts::cluster::Source, net::Family, report::Service, text};

use super::{Kind, Role, Survey, node_ports::describe_port};

pub fn find(survey: &Survey, is_asked: impl Fn(u16) -> bool) -> Vec<Role> {
    let all = survey.cluster.catalog.as_ref().map_or_else(|| in_rules(survey), |catalog| in_catalog(survey, catalog));
    let mut roles = Vec::new();
    for role in all {
        let mut targets: Vec<_> = role.endpoints.iter().flatten().map(|it| it.port).chain(role.target_port).collect();
        targets.sort_unstable();
        targets.dedup();
        for port in targets.into_iter().filter(|port| is_asked(*port)) {
            let pods = role.endpoints.iter().flatten().filter(|it| it.port == port).map(|it| it.ip).collect();
            roles.push(tell(survey, Role { port, kind: Kind::TargetPort, addresses: pods, ..role.clone() }));
        }
        roles.extend(is_asked(role.port).then(|| tell(survey, role)));
    }
    roles
}

fn in_catalog(survey: &Survey, catalog: &Catalog) -> Vec<Role> {
    let ports =
        catalog.services.iter().flat_map(|(name, service)| service.ports.iter().map(move |port| (name, service, port)));
    let described = ports.filter_map(|(name, service, port)| {
        let addresses = service.addresses.iter().map(|(ip, _)| *ip).collect();
        let role = Role { addresses, ..Role::new(port.protocol.parse().ok()?, port.port, Kind::ServicePort) };
        Some(describe_port(role, survey, catalog, name, service, port))
    });
    described.collect()
}

fn in_rules(survey: &Survey) -> Vec<Role> {
    let mut roles = BTreeMap::new();
    for proxy in survey.proxies() {
        for (protocol, entry) in &proxy.entries {
            let port = (entry.service.clone(), entry.port_name.clone());
            let role = roles.entry(port.clone()).or_insert_with(|| Role {
                service: Some(Service { name: port.0.clone(), port_name: port.1.clone(), source: Source::Rules }),
                ..Role::new(*protocol, entry.port, Kind::ServicePort)
            });
            let Some(ip) = entry.ip else {
                role.node_port = Some(entry.port);
                continue;
            };
            (role.port, role.service_port) = (entry.port, Some(entry.port));
            if !role.addresses.iter().any(|known| Family::of(*known) == proxy.family) {
                role.endpoints.get_or_insert_default().extend(proxy.targets.get(&port).into_iter().flatten());
            }
            role.addresses.extend((!role.addresses.contains(&ip)).then_some(ip));
        }
    }
    roles.into_values().filter(|role| role.service_port.is_some()).collect()
}

fn tell(survey: &Survey, mut role: Role) -> Role {
    let service =
        role.service.as_ref().and_then(|service| survey.cluster.catalog.as_ref()?.services.get(&service.name));
    let (name, addresses) = (role.service_name(), text::list(&role.addresses));
    let why = match (role.kind, role.addresses.is_empty()) {
        (Kind::ServicePort, false) => format!(
            "The `port` of Service {name}, which applies only to its own addresses ({addresses}). A ClusterIP has no socket: it exists only in the proxy's rules."
        ),
        (Kind::ServicePort, true) if service.is_some_and(|service| !service.is_headless) => {
            format!("The `port` of Service {name}, whose ClusterIP is not known. It applies only to that address.")
        }
        (Kind::ServicePort, true) => {
            format!("The `port` of Service {name}, which has no ClusterIP, so that clients go straight to its pods.")
        }
        (_, false) => format!(
            "The `targetPort` of Service {name}: its endpoints ({addresses}) should listen there. Unless a pod uses the host's network, ss on the node does not show its socket."
        ),
        (_, true) => {
            format!("The `targetPort` of Service {name}, on which its pods should listen. No ready one is known.")
        }
    };
    let way_in = match role.node_port {
        Some(node_port) if node_port == role.port => "It is also that Service's NodePort.".into(),
        Some(node_port) => format!("It is not that Service's NodePort, which is {node_port}."),
        None => "That Service has no NodePort for it.".into(),
    };
    role.families =
        Family::BOTH.into_iter().filter(|family| role.addresses.iter().any(|ip| Family::of(*ip) == *family)).collect();
    role.summary = format!("{why} {way_in}");
    role
}
