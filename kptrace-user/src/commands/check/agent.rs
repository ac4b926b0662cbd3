//! A node's share of `check --all-nodes`: it lists its ports and their endpoints, and connects where it is told to.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    time::Duration,
};

use anyhow::Result;
use client::check::endpoints::{Bounds, stale};
use kubernetes::Sources;
use model::{
    check::{Offer, Offers, Probe, State, Verdict},
    facts::ObjectName,
    net::Address,
};

use crate::commands::{
    check::{
        connect::{self, Connection, Target},
        destinations, endpoints, is_cluster_ip, judge, outside, select,
    },
    ports::{NoteCode, Protocol, Role, Survey},
    watch::Selection,
};

/// Each node tries its own pods, so of the others it needs only enough to try the ways to them.
const BOUNDS: Bounds = Bounds { of_port: 128, own: 1024, others: 256 };
/// Of the addresses in the rules, in all. The ports past that are not compared with a twin's.
const MAX_TARGETS: usize = 16_384;

/// What an agent keeps of its offers.
#[derive(Default)]
pub struct Prober {
    protocol: Protocol,
    /// The Service of each ready endpoint that it tries.
    services: HashMap<Address, ObjectName>,
    /// The Service of each port, with its ready endpoints.
    ports: Vec<(u16, BTreeSet<Address>, ObjectName)>,
    own_addresses: Vec<IpAddr>,
}

/// Narrows `selection` to what will be tried.
pub async fn offers(selection: &mut Selection) -> Result<(Offers, Prober)> {
    let (survey, protocol) =
        (Survey::take(&Sources::default()).await?, selection.protocols.first().copied().unwrap_or_default());
    let (roles, others): (Vec<_>, Vec<_>) = select(&survey, protocol, &selection.ports, &selection.services)?
        .into_iter()
        .partition(|role| role.protocol == protocol);
    let failing = roles.iter().filter(|role| judge::needs_prediction(&survey, role));
    let predictions = outside::predict(failing.flat_map(destinations).collect(), protocol, &survey.cluster).await?;
    let tested: Vec<_> = roles.iter().filter(|role| judge::is_tried(&survey, role)).collect();
    let (mut choices, mut room) = (endpoints::choose(&survey, &tested, BOUNDS).into_iter(), MAX_TARGETS);
    let offer = |role: &Role| {
        let verdict = judge::untried(&survey, role, &predictions)
            .map(|verdict| outside::with_predicted_cause(verdict, role, &predictions));
        let targets = endpoints::targets(&survey, role).filter(|targets| targets.len() <= room);
        room -= targets.as_ref().map_or(0, |targets| targets.len());
        let stale = role.note(NoteCode::StaleRule).map(|note| stale(note.summary.clone()));
        Offer {
            port: role.port,
            service: role.service.clone(),
            destinations: destinations(role).filter(|_| verdict.is_none()).collect(),
            endpoints: verdict.is_none().then(|| choices.next()).flatten().unwrap_or_default().endpoints,
            verdict,
            has_listener: !is_cluster_ip(role) && survey.listeners_on(protocol, role.port).next().is_some(),
            is_cluster_ip: is_cluster_ip(role),
            families: role.serving.iter().map(|serving| serving.family).collect(),
            served_on: role.endpoint_nodes.clone().filter(|_| role.is_policy_local == Some(true)).map(distinct),
            ready_endpoints: role.endpoints.as_ref().map_or(0, Vec::len),
            targets: targets.map(Vec::from_iter),
            stale: stale.map(|verdict| Verdict { state: State::Warning, ..verdict }),
        }
    };
    let ports: Vec<_> = roles.iter().map(offer).collect();
    let (cluster_ips, node_ports): (Vec<_>, Vec<_>) = ports.iter().partition(|offer| offer.is_cluster_ip);
    selection.ports = node_ports.iter().map(|offer| offer.port..=offer.port).collect();
    selection.services =
        distinct(cluster_ips.iter().filter_map(|it| Some(it.service.as_ref()?.name.clone())).collect());
    selection.addresses = ports.iter().flat_map(|offer| &offer.endpoints).map(|it| it.address).collect();
    let services = ports.iter().flat_map(Offer::ready_to_try).map(|(service, address)| (address, service)).collect();
    let skipped = client::check::plugin::other_protocols(protocol, others.len(), "port");
    let ready = |offer: &Offer| {
        let name = offer.service.as_ref()?.name.clone();
        Some((offer.port, endpoints::ready_in(survey.cluster.catalog.as_ref()?, protocol, &name), name))
    };
    let prober =
        Prober { protocol, services, ports: ports.iter().filter_map(ready).collect(), own_addresses: survey.addresses };
    let offers = Offers { ports, limits: survey.gaps.iter().cloned().chain(skipped).collect() };
    Ok((offers, prober))
}

fn distinct<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items.dedup();
    items
}

impl Prober {
    pub async fn probe(&self, destinations: Vec<Address>, limit: Duration) -> Vec<Probe> {
        let targets = destinations.into_iter().map(|address| Target::remote(self.protocol, address));
        let connections = connect::all(targets.collect(), limit).await;
        let connections = connections.inspect_err(|error| log::warn!("cannot connect to other nodes: {error}"));
        let mut probes: Vec<_> = connections.into_iter().flatten().map(Connection::into_probe).collect();
        if probes.iter().any(|probe| probe.failure.is_some())
            && let Some(now) = endpoints::list_again(&Default::default(), &self.own_addresses).await
        {
            let changed = self
                .ports
                .iter()
                .filter(|(_, ready, service)| endpoints::ready_in(&now, self.protocol, service) != *ready);
            let changed: BTreeSet<_> = changed.map(|(port, ..)| *port).collect();
            for probe in probes.iter_mut().filter(|probe| probe.failure.is_some()) {
                match self.services.get(&probe.destination) {
                    Some(service) => {
                        probe.has_departed =
                            !endpoints::ready_in(&now, self.protocol, service).contains(&probe.destination)
                    }
                    None => probe.has_service_changed = changed.contains(&probe.destination.port),
                }
            }
        }
        probes
    }
}
