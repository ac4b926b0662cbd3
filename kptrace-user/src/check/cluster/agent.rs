//! A node's share of the work: it lists its NodePorts, and connects to those of others.

use std::{io::ErrorKind, time::Duration};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    check::{
        connect::{self, Connection, Ending, Target},
        destinations, judge,
        result::Verdict,
        select,
    },
    cluster::Sources,
    net::Address,
    ports::{Protocol, Survey},
    report::{Outcome, Report, Service},
    text,
    watch::Selection,
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Offers {
    pub ports: Vec<Offer>,
    /// What could not be read or done.
    pub limits: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Offer {
    pub port: u16,
    pub service: Option<Service>,
    /// Empty if it is not meant to answer here, and `verdict` says why.
    pub destinations: Vec<Address>,
    pub verdict: Option<Verdict>,
    /// Whether a socket of the node would answer if no rule translated the SYN.
    pub has_listener: bool,
}

/// One connection to another node.
#[derive(Debug, Serialize, Deserialize)]
pub struct Probe {
    pub source_port: u16,
    pub destination: Address,
    /// How it ended, as the rest of a sentence, unless it connected.
    pub failure: Option<String>,
    /// Whether it failed before a SYN could leave.
    pub is_undecided: bool,
    /// Whether it failed as it does when the client has no route, which a router may also cause.
    pub is_unrouted: bool,
}

pub async fn offers(selection: &Selection) -> Result<Offers> {
    let survey = Survey::take(&Sources::default()).await?;
    let (roles, others): (Vec<_>, Vec<_>) = select(&survey, &selection.ports, &selection.services)?
        .into_iter()
        .partition(|role| role.protocol == Protocol::Tcp);
    let ports = roles.iter().map(|role| {
        let verdict = judge::without_connecting(&survey, role);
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
    connections.into_iter().flatten().map(Probe::of).collect()
}

impl Probe {
    fn of(Connection { destination, source, ending }: Connection) -> Self {
        let kind = if let Ending::Failed(error) = &ending { Some(error.kind()) } else { None };
        let is_undecided = matches!(ending, Ending::Undecided(_)) || kind == Some(ErrorKind::AddrNotAvailable);
        let is_unrouted = kind.is_some_and(|kind| kind != ErrorKind::ConnectionRefused);
        let failure = match ending {
            Ending::Connected | Ending::ConnectedToListener => None,
            Ending::TimedOut(limit) => Some(format!("got no answer in {limit:?}")),
            Ending::Failed(error) => Some(format!("failed: {}", error.kind())),
            Ending::Undecided(error) => Some(format!("could not be made: {error}")),
        };
        Self { source_port: source.map_or(0, |source| source.port), destination, failure, is_undecided, is_unrouted }
    }

    /// A report of an earlier SYN's fate says nothing of the one that got through.
    pub fn agrees_with(&self, report: &Report) -> bool {
        self.failure.is_some() || report.outcome == Outcome::Answered
    }
}
