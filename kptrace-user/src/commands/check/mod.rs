//! Tests this node's NodePorts for a monitoring system.
//!
//! Each is judged twice: by a traced connection from the node itself, and, since that skips
//! PREROUTING and FORWARD, by what the rules and sysctls would do to a SYN from outside.

pub mod cluster;
mod connect;
pub mod json;
mod judge;
mod outside;
pub mod plugin;
mod result;
mod trace;

use std::{ops::RangeInclusive, time::Duration};

use anyhow::{Result, bail, ensure};
use kubernetes::Sources;
use linux::evidence::Evidence;
use model::{facts::ObjectName, net::Address, text};

use self::result::PortResult;
use crate::commands::ports::{self, Kind, Protocol, Role, Survey};

pub use result::Checkup;

pub struct Options {
    pub ports: Vec<RangeInclusive<u16>>,
    pub services: Vec<ObjectName>,
    pub timeout: Duration,
    pub is_local_only: bool,
    pub sources: Sources,
    pub evidence: Evidence,
}

pub async fn run(options: Options) -> Result<Checkup> {
    let survey = Survey::take(&options.sources).await?;
    let (roles, others): (Vec<_>, Vec<_>) = select(&survey, &options.ports, &options.services)?
        .into_iter()
        .partition(|role| role.protocol == Protocol::Tcp);
    let tested = roles.iter().filter(|role| judge::without_connecting(&survey, role).is_none());
    let failing = roles.iter().filter(|role| judge::fails_without_connecting(&survey, role));
    let predicted = tested.clone().chain(failing).filter(|_| !options.is_local_only).flat_map(destinations).collect();
    let destinations: Vec<_> = tested.flat_map(destinations).collect();
    let (trial, predictions) =
        tokio::join!(trace::connect(&survey, &destinations, &options), outside::predict(predicted, &survey.cluster));
    let (trial, predictions) = (trial?, predictions?);
    let results = roles.iter().map(|role| judge::port(&survey, role, &trial, &predictions));
    Ok(Checkup::new(&survey, results.collect::<Vec<PortResult>>(), others.len(), trial.untraced, options.is_local_only))
}

/// One address of each family stands for all, since they share the Service's rules.
fn destinations(role: &Role) -> impl Iterator<Item = Address> {
    role.serving.iter().filter_map(|serving| Some(Address { ip: *serving.addresses.first()?, port: role.port }))
}

/// The NodePorts that were asked for. Finding none of those is an error, never a success.
fn select(survey: &Survey, wanted: &[RangeInclusive<u16>], services: &[ObjectName]) -> Result<Vec<Role>> {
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
        !roles.is_empty() || survey.cluster.catalog.is_some(),
        "kube-proxy's rules have no NodePort, and only the API server could tell whether they should{}",
        gaps()
    );
    let is_of = |role: &Role, name: &ObjectName| role.service.as_ref().is_some_and(|service| service.name == *name);
    let require = |what: String, found: Vec<&Role>| {
        ensure!(!found.is_empty(), "there is no {what} in {known}{}", gaps());
        let protocols = found.iter().map(|role| format!("{}/{}", role.port, role.protocol));
        let has_tcp = found.iter().any(|role| role.protocol == Protocol::Tcp);
        ensure!(has_tcp, "only TCP can be checked, not {}", text::list(protocols));
        Ok(())
    };
    for range in wanted {
        let last = if range.len() == 1 { String::new() } else { format!("-{}", range.end()) };
        require(format!("NodePort {}{last}", range.start()), roles.iter().filter(|role| role.is_in(range)).collect())?;
    }
    for name in services {
        require(format!("Service {name} with a NodePort"), roles.iter().filter(|role| is_of(role, name)).collect())?;
    }
    if !wanted.is_empty() || !services.is_empty() {
        roles.retain(|role| {
            wanted.iter().any(|range| role.is_in(range)) || services.iter().any(|name| is_of(role, name))
        });
    }
    Ok(roles)
}
