//! Tests this node's NodePorts for a monitoring system.
//!
//! Each is judged twice: by a traced connection from the node itself, and, since that skips
//! PREROUTING and FORWARD, by what the rules and sysctls would do to a SYN from outside. Each of
//! its endpoints gets a connection too.

pub mod agent;
pub mod aspects;
pub mod connect;
mod dns;
mod endpoints;
pub mod json;
mod judge;
pub mod mtu;
mod outside;
pub mod plugin;
mod result;
mod trace;

use std::{collections::BTreeSet, ops::RangeInclusive, time::Duration};

use anyhow::{Result, bail, ensure};
use client::check::endpoints::{Bounds, untried};
use host::evidence::Evidence;
use kubernetes::Sources;
use model::{
    facts::{self, ObjectName},
    net::{Address, Family},
    text,
};

use self::result::Gaps;
use crate::commands::ports::{self, Kind, Protocol, Role, Survey};

pub use result::Checkup;

const BOUNDS: Bounds = Bounds { of_port: 256, own: 1024, others: 2048 };

pub struct Options {
    pub protocol: Protocol,
    pub ports: Vec<RangeInclusive<u16>>,
    pub services: Vec<ObjectName>,
    pub timeout: Duration,
    pub is_local_only: bool,
    pub tests_mtu: bool,
    pub sources: Sources,
    pub evidence: Evidence,
}

pub async fn run(options: Options) -> Result<Checkup> {
    let survey = Survey::take(&options.sources).await?;
    let (roles, others): (Vec<_>, Vec<_>) = select(&survey, options.protocol, &options.ports, &options.services)?
        .into_iter()
        .partition(|role| role.protocol == options.protocol);
    let tested: Vec<_> = roles.iter().filter(|role| judge::is_tried(&survey, role)).collect();
    let failing = roles.iter().filter(|role| judge::needs_prediction(&survey, role));
    let predicted = tested.iter().copied().chain(failing).filter(|role| !options.is_local_only && !is_cluster_ip(role));
    let choices = endpoints::choose(&survey, &tested, BOUNDS);
    let (cluster_ips, node_ports): (Vec<&Role>, Vec<_>) = tested.iter().partition(|role| is_cluster_ip(role));
    let node_ports: Vec<_> = node_ports.into_iter().flat_map(destinations).collect();
    let chosen = choices.iter().flat_map(|choice| &choice.endpoints).map(|endpoint| endpoint.address);
    let elsewhere: BTreeSet<_> = cluster_ips.into_iter().flat_map(destinations).chain(chosen).collect();
    let elsewhere: Vec<_> = elsewhere.into_iter().filter(|address| !node_ports.contains(address)).collect();
    let (trial, predictions) = tokio::join!(
        trace::connect(&survey, &node_ports, &elsewhere, &options),
        outside::predict(predicted.flat_map(destinations).collect(), options.protocol, &survey.cluster)
    );
    let (mut trial, predictions) = (trial?, predictions?);

    let ready = tested.iter().zip(&choices).flat_map(|(role, choice)| {
        choice.endpoints.iter().filter_map(|endpoint| endpoint.as_ready(role.service.as_ref()))
    });
    let has_failed = |address| trial.connections.get(&address).is_some_and(|it| it.ending.failure().is_some());
    let mut failed: Vec<_> = ready.filter(|(_, address)| survey.cluster.is_live && has_failed(*address)).collect();
    if !failed.is_empty()
        && let Some(now) = endpoints::list_again(&options.sources.credentials, &survey.addresses).await
    {
        failed.retain(|(service, address)| !endpoints::ready_in(&now, options.protocol, service).contains(address));
        failed.iter().for_each(|(_, departed)| _ = trial.connections.remove(departed));
    }

    let has_answered =
        |address: &Address| trial.connections.get(address).is_some_and(|it| it.ending.failure().is_none());
    let peers = choices.iter().flat_map(|choice| &choice.endpoints).map(|it| it.address).filter(has_answered);
    let peers: BTreeSet<_> = peers.filter(|_| options.tests_mtu).map(|address| address.ip).collect();
    trial.mtus = mtu::measure(peers.iter().copied());
    let untested = client::check::mtu::untested(peers.len() - trial.mtus.len());

    let judge = |role: &Role| {
        let choice = tested.iter().position(|it| std::ptr::eq(*it, role)).map(|place| &choices[place]);
        judge::port(&survey, role, choice.map_or(&[], |choice| &choice.endpoints), &trial, &predictions)
    };
    let (results, all) = (roles.iter().map(judge).collect(), choices.iter().map(|choice| choice.all).sum());
    let untried = untried(all - choices.iter().map(|choice| choice.endpoints.len()).sum::<usize>(), all);
    let gaps =
        Gaps { protocol: options.protocol, other_protocols: others.len(), untraced: trial.untraced, untried, untested };
    Ok(Checkup::new(&survey, results, gaps, options.is_local_only))
}

fn is_cluster_ip(role: &Role) -> bool {
    role.kind == Kind::ServicePort
}

/// Only DNS can be asked something that it must answer, so any other UDP port is judged by its rules.
fn can_be_tried(survey: &Survey, role: &Role) -> bool {
    let declared = || {
        let service = role.service.as_ref()?;
        let mut ports = survey.cluster.catalog.as_ref()?.services.get(&service.name)?.ports_of(role.protocol);
        ports.find(|port| port.name == service.port_name).map(|port| port.is_dns)
    };
    let mut numbers = role.endpoints.iter().flatten().map(|endpoint| endpoint.port).chain([role.port]);
    role.protocol == Protocol::Tcp || declared() == Some(true) || numbers.any(|number| number == model::dns::PORT)
}

/// One address of each family stands for all, since they share the Service's rules.
fn destinations(role: &Role) -> impl Iterator<Item = Address> {
    let of_node = role.serving.iter().filter_map(|serving| serving.addresses.first());
    let of_service = Family::BOTH.map(|family| role.addresses.iter().find(|ip| Family::of(**ip) == family));
    of_node
        .chain(of_service.into_iter().flatten().filter(|_| is_cluster_ip(role)))
        .map(|&ip| Address { ip, port: role.port })
}

/// The ports that were asked for. Finding none of those is an error, never a success.
fn select(
    survey: &Survey,
    protocol: Protocol,
    wanted: &[RangeInclusive<u16>],
    services: &[ObjectName],
) -> Result<Vec<Role>> {
    let gaps = || survey.gaps.iter().map(|gap| format!("; {gap}")).collect::<String>();
    let known = match (&survey.cluster.catalog, survey.cluster.is_live) {
        (Some(_), true) => "the cluster",
        (Some(_), false) => "the --services file",
        (None, _) if survey.proxies().next().is_some() && survey.other_proxy.is_none() => "kube-proxy's rules",
        (None, _) => bail!("neither the API server nor kube-proxy's rules tell which NodePorts there are{}", gaps()),
    };
    let mut roles = ports::roles(survey, &[]);
    roles.retain(|role| role.kind == Kind::NodePort);
    ensure!(
        !roles.is_empty() || !services.is_empty() || survey.cluster.catalog.is_some(),
        "kube-proxy's rules have no NodePort, and only the API server could tell whether they should{}",
        gaps()
    );
    let is_of = |role: &Role, name: &ObjectName| role.service.as_ref().is_some_and(|service| service.name == *name);
    let require = |what: String, found: Vec<&Role>| {
        ensure!(!found.is_empty(), "there is no {what} in {known}{}", gaps());
        let protocols = found.iter().map(|role| format!("{}/{}", role.port, role.protocol));
        let other = found.iter().map(|role| role.protocol).find(|other| Protocol::FOLLOWED.contains(other));
        let advice = other.map_or("SCTP cannot be checked".into(), |other| format!("--protocol {other} checks that"));
        let has_protocol = found.iter().any(|role| role.protocol == protocol);
        ensure!(has_protocol, "only {} is checked, not {}; {advice}", protocol.name(), text::list(protocols));
        Ok(())
    };
    for range in wanted {
        let last = if range.len() == 1 { String::new() } else { format!("-{}", range.end()) };
        require(format!("NodePort {}{last}", range.start()), roles.iter().filter(|role| role.is_in(range)).collect())?;
    }
    for name in services {
        if !roles.iter().any(|role| is_of(role, name) && (role.protocol == protocol || protocol == Protocol::Tcp)) {
            roles.extend(cluster_ip_roles(survey, name)?);
        }
        require(format!("Service {name} with a port"), roles.iter().filter(|role| is_of(role, name)).collect())?;
    }
    if !wanted.is_empty() || !services.is_empty() {
        roles.retain(|role| {
            wanted.iter().any(|range| role.is_in(range)) || services.iter().any(|name| is_of(role, name))
        });
    }
    Ok(roles)
}

/// The ports of a Service that has no NodePort, each with its ClusterIPs alone.
fn cluster_ip_roles(survey: &Survey, name: &ObjectName) -> Result<Vec<Role>> {
    let service = survey.cluster.catalog.as_ref().and_then(|catalog| catalog.services.get(name));
    if let Some(target) = service.and_then(|service| service.external_name.as_ref()) {
        bail!("{name} is an ExternalName Service: only a name in DNS for {target}, with no address or rules to check");
    }
    let entries = survey.proxies().flat_map(|proxy| &proxy.entries).filter(|(_, entry)| entry.service == *name);
    let numbers = service.iter().flat_map(|it| &it.ports).map(|it| it.port).chain(entries.map(|(_, it)| it.port));
    let mut roles = ports::roles(survey, &numbers.map(|number| number..=number).collect::<Vec<_>>());
    roles.retain(|role| is_cluster_ip(role) && role.service.as_ref().is_some_and(|service| service.name == *name));
    for role in &mut roles {
        role.addresses.retain(|ip| {
            let is_cluster_ip = service.is_none_or(|it| it.addresses.contains(&(*ip, facts::cluster::Role::ClusterIp)));
            is_cluster_ip && survey.addresses_in(Family::of(*ip)).next().is_some()
        });
    }
    Ok(roles)
}
