//! A node's share of the work: it lists its NodePorts, and connects to those of others.

use std::{io::ErrorKind, time::Duration};

use anyhow::Result;
use kubernetes::Sources;
use model::{
    check::{Offer, Offers, Probe},
    net::Address,
    text,
};

use crate::commands::{
    check::{
        connect::{self, Connection, Ending, Target},
        destinations, judge, outside, select,
    },
    ports::{Protocol, Survey},
    watch::Selection,
};

pub async fn offers(selection: &Selection) -> Result<Offers> {
    let survey = Survey::take(&Sources::default()).await?;
    let (roles, others): (Vec<_>, Vec<_>) = select(&survey, &selection.ports, &selection.services)?
        .into_iter()
        .partition(|role| role.protocol == Protocol::Tcp);
    let failing = roles.iter().filter(|role| judge::fails_without_connecting(&survey, role));
    let predictions = outside::predict(failing.flat_map(destinations).collect(), &survey.cluster).await?;
    let ports = roles.iter().map(|role| {
        let verdict = judge::without_connecting(&survey, role)
            .map(|verdict| outside::with_predicted_cause(verdict, role, &predictions));
        Offer {
            port: role.port,
            service: role.service.clone(),
            destinations: destinations(role).filter(|_| verdict.is_none()).collect(),
            verdict,
            has_listener: survey.listeners_on(Protocol::Tcp, role.port).next().is_some(),
        }
    });
    let skipped = (!others.is_empty())
        .then(|| format!("{} of UDP or SCTP cannot be checked", text::count(others.len(), "NodePort")));
    Ok(Offers { ports: ports.collect(), limits: survey.gaps.iter().cloned().chain(skipped).collect() })
}

pub async fn probe(destinations: Vec<Address>, limit: Duration) -> Vec<Probe> {
    let targets = destinations.into_iter().map(|address| Target { address, is_remote: true, has_listener: false });
    let connections = connect::all(targets.collect(), limit).await;
    let connections = connections.inspect_err(|error| log::warn!("cannot connect to other nodes: {error}"));
    connections.into_iter().flatten().map(outcome).collect()
}

fn outcome(Connection { destination, source, ending }: Connection) -> Probe {
    let kind = if let Ending::Failed(error) = &ending { Some(error.kind()) } else { None };
    let is_undecided = matches!(ending, Ending::Undecided(_)) || kind == Some(ErrorKind::AddrNotAvailable);
    let is_unrouted = kind.is_some_and(|kind| kind != ErrorKind::ConnectionRefused);
    let failure = match ending {
        Ending::Connected | Ending::ConnectedToListener => None,
        Ending::TimedOut(limit) => Some(format!("got no answer in {limit:?}")),
        Ending::Failed(error) => Some(format!("failed: {}", error.kind())),
        Ending::Undecided(error) => Some(format!("could not be made: {error}")),
    };
    Probe { source_port: source.map_or(0, |source| source.port), destination, failure, is_undecided, is_unrouted }
}
