//! NodePorts in IPVS mode, where each has a virtual service on each of the node's addresses.

use std::collections::BTreeSet;

use model::{
    facts::ipvs::VirtualService,
    net::{Address, Family},
};

use super::{Handling, Kind, Protocol, Role, Serving, Survey};

fn on_node(survey: &Survey) -> impl Iterator<Item = &VirtualService> {
    survey.virtual_services.iter().flatten().filter(|service| survey.addresses.contains(&service.address.ip))
}

fn of<'a>(survey: &'a Survey, role: &Role) -> impl Iterator<Item = &'a VirtualService> {
    on_node(survey).filter(|service| (service.protocol, service.address.port) == (role.protocol as u8, role.port))
}

/// The servers that get new connections.
pub fn targets(survey: &Survey, role: &Role) -> BTreeSet<Address> {
    of(survey, role).flat_map(VirtualService::usable_servers).map(|server| server.address).collect()
}

pub fn has_family(survey: &Survey, role: &Role, family: Family) -> bool {
    of(survey, role).any(|service| service.address.family() == family)
}

pub fn serving(survey: &Survey, role: &Role, family: Family) -> Serving {
    let services: Vec<_> = of(survey, role).filter(|service| service.address.family() == family).collect();
    let is_served = |ip: &_| services.is_empty() || services.iter().any(|service| service.address.ip == *ip);
    let has_endpoints = role.endpoints.as_ref().is_some_and(|ready| !ready.is_empty());
    let here = survey.cluster.node.as_ref().unwrap_or(&survey.node);
    let are_elsewhere = has_endpoints && role.endpoint_nodes.as_ref().is_some_and(|nodes| !nodes.contains(here));
    let handling = match services.first() {
        None => Handling::RulesMissing,
        // kube-proxy then lists the other nodes' pods, which answer only clients in the cluster.
        Some(_) if are_elsewhere && role.is_policy_local == Some(true) => Handling::NoLocalEndpoints,
        Some(_) if services.iter().any(|service| service.lack().is_none()) => Handling::Translated,
        Some(service) if service.servers.is_empty() && has_endpoints && role.is_policy_local == Some(true) => {
            Handling::NoLocalEndpoints
        }
        Some(_) => Handling::NoEndpoints,
    };
    let lack = format!("IPVS has no virtual service for it on any {family} address of this node");
    Serving {
        family,
        handling,
        addresses: survey.addresses_in(family).filter(is_served).collect(),
        lack: services.is_empty().then_some(lack),
        is_by_ipvs: true,
    }
}

/// A role for each virtual service's port that is not one of `known`. A Service's external address
/// may be one of the node's, and its port is then no NodePort.
pub fn unnamed(survey: &Survey, known: &[Role]) -> Vec<Role> {
    let mut external = BTreeSet::new();
    for service in survey.cluster.catalog.iter().flat_map(|catalog| catalog.services.values()) {
        let own = service.addresses.iter().filter(|(ip, _)| survey.addresses.contains(ip));
        external.extend(own.flat_map(|&(ip, _)| service.ports.iter().map(move |port| Address { ip, port: port.port })));
    }
    let port = |service: &VirtualService| Some((Protocol::from_number(service.protocol)?, service.address.port));
    let mut ports: BTreeSet<_> =
        on_node(survey).filter(|it| !external.contains(&it.address)).filter_map(port).collect();
    known.iter().for_each(|role| _ = ports.remove(&(role.protocol, role.port)));
    ports.into_iter().map(|(protocol, port)| Role::new(protocol, port, Kind::NodePort)).collect()
}

/// The fate in a few words, and in full.
pub fn words(survey: &Survey, role: &Role, handling: Handling, ready: &str, place: &str) -> (String, String) {
    let lack = of(survey, role).find_map(VirtualService::lack).unwrap_or_default();
    match handling {
        Handling::Translated => (
            format!("{ready}, by IPVS on {place}"),
            format!(
                "On {place} of this node, an IPVS virtual service sends it to {}. That comes after the INPUT rules and before any socket is looked up, so it needs none.",
                model::text::list(targets(survey, role))
            ),
        ),
        Handling::NoLocalEndpoints => (
            "not served: policy Local, and no endpoint here".into(),
            format!("Its externalTrafficPolicy is Local and no endpoint is on this node, so outside clients get no answer. {lack}").trim_end().into(),
        ),
        _ => ("rejected: IPVS has no server".into(), lack),
    }
}
