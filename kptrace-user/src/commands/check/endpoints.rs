//! Tries a Service's endpoints one by one, since a connection to the Service reaches only one of them.

use std::{collections::BTreeSet, net::IpAddr};

use client::check::endpoints::{Bounds, CONTROLLER_LAG, Choice, sample};
use kubernetes::{Catalog, Snapshot, Sources, credentials::Credentials};
use model::{
    check::Endpoint,
    facts::{ObjectName, cluster},
    net::{Address, Protocol},
    report::Pod,
};

use super::{destinations, is_cluster_ip};
use crate::commands::ports::{NoteCode, Role, Survey};

/// For each of `roles`.
pub fn choose(survey: &Survey, roles: &[&Role], bounds: Bounds) -> Vec<Choice> {
    let here = survey.cluster.node.as_ref().unwrap_or(&survey.node);
    sample(roles.iter().map(|role| candidates(survey, role)).collect(), here, bounds)
}

/// Those to which this node may send the port's clients.
fn candidates(survey: &Survey, role: &Role) -> Vec<Endpoint> {
    let here = survey.cluster.node.as_ref().unwrap_or(&survey.node);
    let (ready, targets) = (ready(survey, role), targets(survey, role).filter(|targets| !targets.is_empty()));
    let is_policy_local =
        if is_cluster_ip(role) { is_internal_policy_local(survey, role) } else { role.is_policy_local == Some(true) };
    // Another proxy may keep the client's address, and a network policy then treats a node differently.
    let is_left_to_other = survey.other_proxy.is_some() && !survey.has_kube_proxys_rules();
    let mut endpoints: Vec<_> = match ready {
        Some(ready) => {
            let is_stale = |target: &&Address| ready.iter().all(|it| it.address != **target);
            let stale = targets.iter().flatten().filter(|_| role.note(NoteCode::StaleRule).is_some()).filter(is_stale);
            let stale: Vec<_> = stale.map(|&address| Endpoint { address, pod: None, is_stale: true }).collect();
            let used =
                ready.into_iter().filter(|it| targets.as_ref().is_none_or(|targets| targets.contains(&it.address)));
            let used = used.filter(|it| !(is_policy_local || is_left_to_other) || it.node.as_ref() == Some(here));
            let endpoint = |cluster::Endpoint { address, pod, node, .. }| Endpoint {
                address,
                pod: pod.map(|name| Pod { name, node }),
                is_stale: false,
            };
            used.map(endpoint).chain(stale).collect()
        }
        None => targets.into_iter().flatten().map(|address| Endpoint { address, pod: None, is_stale: false }).collect(),
    };
    let families: Vec<_> = destinations(role).map(|it| it.family()).collect();
    let is_served = |family| {
        if families.is_empty() { survey.addresses_in(family).next().is_some() } else { families.contains(&family) }
    };
    endpoints.retain(|it| is_served(it.address.family()));
    endpoints
}

/// `None` unless the API server says so now: a pod in a saved file may be long gone.
fn ready(survey: &Survey, role: &Role) -> Option<Vec<cluster::Endpoint>> {
    let catalog = survey.cluster.catalog.as_ref().filter(|it| survey.cluster.is_live && it.endpoints.is_some())?;
    let service = role.service.as_ref()?;
    let port =
        catalog.services.get(&service.name)?.ports_of(role.protocol).find(|port| port.name == service.port_name)?;
    Some(catalog.endpoints(&service.name, port).into_iter().filter(|it| it.is_usable).collect())
}

pub fn is_internal_policy_local(survey: &Survey, role: &Role) -> bool {
    let service = || survey.cluster.catalog.as_ref()?.services.get(&role.service.as_ref()?.name);
    service().is_some_and(|service| service.is_internal_policy_local)
}

/// Where this node's rules, or IPVS, send the port. `None` if they were not read.
pub fn targets(survey: &Survey, role: &Role) -> Option<BTreeSet<Address>> {
    if let Some(all) = &survey.virtual_services {
        let own: Vec<_> = destinations(role).collect();
        let services = all.iter().filter(|it| it.protocol == role.protocol as u8 && own.contains(&it.address));
        return Some(services.flat_map(|it| it.usable_servers()).map(|server| server.address).collect());
    }
    let service = role.service.as_ref().filter(|_| survey.has_kube_proxys_rules())?;
    let key = (service.name.clone(), service.port_name.clone());
    Some(survey.proxies().filter_map(|proxy| proxy.targets.get(&key)).flatten().copied().collect())
}

/// The Services as they are after a failure. An endpoint that is no longer ready, as in a rollout, gets no client.
pub async fn list_again(credentials: &Credentials, own: &[IpAddr]) -> Option<Catalog> {
    tokio::time::sleep(CONTROLLER_LAG).await;
    let sources = Sources { credentials: credentials.clone(), ..Sources::default() };
    Snapshot::take(&sources, own).await.ok()?.catalog.filter(|catalog| catalog.endpoints.is_some())
}

pub fn ready_in(catalog: &Catalog, protocol: Protocol, name: &ObjectName) -> BTreeSet<Address> {
    let ports = catalog.services.get(name).into_iter().flat_map(|service| service.ports_of(protocol));
    ports.flat_map(|port| catalog.endpoints(name, port)).filter(|it| it.is_usable).map(|it| it.address).collect()
}
