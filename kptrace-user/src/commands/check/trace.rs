//! Makes the connections, and traces them if this process may.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
    sync::{Arc, mpsc},
};

use anyhow::Result;
use kubernetes::Sources;
use linux::probes::Networks;
use model::{
    check::PathMtu,
    net::Address,
    report::{Record, Report},
};
use output::{Feed, Format, Gate};
use tokio::sync::oneshot;

use super::{
    Options,
    connect::{self, Connection, Target},
};
use crate::commands::{
    ports::Survey,
    watch::{self, Selection, Session},
};

#[derive(Default)]
pub struct Trial {
    /// By destination.
    pub connections: HashMap<Address, Connection>,
    /// The last word on each attempt, by its client's port and its destination.
    reports: HashMap<(u16, Address), Arc<Report>>,
    pub mtus: BTreeMap<IpAddr, PathMtu>,
    /// Why nothing was traced.
    pub untraced: Option<String>,
}

impl Trial {
    pub fn report(&self, connection: &Connection) -> Option<&Arc<Report>> {
        self.reports.get(&(connection.source?.port, connection.destination))
    }
}

/// `others` are ClusterIPs and endpoints.
pub async fn connect(survey: &Survey, node_ports: &[Address], others: &[Address], options: &Options) -> Result<Trial> {
    let mut trial = Trial::default();
    if node_ports.is_empty() && others.is_empty() {
        return Ok(trial);
    }
    let target = |&address: &Address| Target {
        protocol: options.protocol,
        address,
        is_remote: false,
        has_listener: survey.listeners_on(options.protocol, address.port).any(|listener| listener.takes(address)),
    };
    let remote = others.iter().copied().map(|address| Target::remote(options.protocol, address));
    let session = Session::start(tracing(survey, node_ports, others, options)).await;
    let connecting = connect::all(node_ports.iter().map(target).chain(remote).collect(), options.timeout);
    let (done, is_done) = oneshot::channel::<()>();
    // As a task of its own it goes on if tracing fails.
    let connections = tokio::spawn(async move {
        let _until_done = done;
        connecting.await
    });
    let traced = match session {
        Ok(session) => reports(session, async { _ = is_done.await }).await,
        Err(error) => Err(error),
    };
    match traced {
        Ok(reports) => trial.reports = reports,
        Err(error) => trial.untraced = Some(format!("{error:#}")),
    }
    trial.connections =
        connections.await??.into_iter().map(|connection| (connection.destination, connection)).collect();
    Ok(trial)
}

fn tracing(survey: &Survey, node_ports: &[Address], others: &[Address], options: &Options) -> watch::Options {
    let sources = others.iter().filter_map(|address| connect::source_for(*address));
    let own: HashSet<_> = node_ports.iter().map(|address| address.ip).chain(sources).map(Into::into).collect();
    let selection = Selection {
        protocols: vec![options.protocol],
        ports: node_ports.iter().map(|address| address.port..=address.port).collect(),
        addresses: others.into(),
        networks: Networks { from: own.into_iter().collect(), ..Networks::default() },
        ..Selection::default()
    };
    let sources = Sources {
        credentials: options.sources.credentials.clone(),
        // A pipe has been read to its end, and a server that has failed once is not waited for again.
        file: options.sources.file.clone().filter(|path| path.is_file()),
        no_api: !survey.cluster.is_live,
    };
    watch::Options { selection, sources, evidence: options.evidence.clone(), has_connections: false }
}

async fn reports(session: Session, stop: impl Future<Output = ()>) -> Result<HashMap<(u16, Address), Arc<Report>>> {
    let (sender, collected) = mpsc::channel();
    // The format only chooses the records: each revision of an attempt.
    let mut feed = Feed::start_with(Gate::default(), Format::Json, move |records| {
        let reports = records.iter().filter_map(|record| match record {
            Record::Attempt(report) | Record::Closed(report) => {
                Some(((report.client.port, report.destination), report))
            }
            Record::Status(_) | Record::Repeats(_) => None,
        });
        Ok(sender.send(HashMap::from_iter(reports))?)
    })?;
    let traced = session.run(&mut feed, stop, |_| {}).await;
    traced.and(feed.close().await)?;
    Ok(collected.recv()?)
}
