//! `kptrace watch`.

use std::{
    net::{Ipv4Addr, SocketAddr},
    ops::RangeInclusive,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use client::names::{Name, Named};
use host::evidence::Evidence;
use ipnet::IpNet;
use kptrace_ebpf::selection::MAX_NETWORKS;
use kubernetes::Sources;
use model::net::Protocol;
use output::{Feed, Format, Gate, Metrics, Origin, job_control};
use recording::{ClusterRecorder, Recorder};
use remote::{Agents, Fleet, Work, manifest};
use smol_str::SmolStr;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};
use wire::protocol::Request;

use super::{
    here::Tracing,
    nodes::{Nodes, with_evidence},
    signals::Signals,
    values,
};

/// After a signal, how long a reader of the output may take over the last records.
const READER_PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(
    after_help = "With no selection, every NodePort is watched. Needs root, unless --node or --all-nodes is given."
)]
pub struct Watch {
    #[command(flatten)]
    selection: SelectionFlags,
    #[command(flatten)]
    gate: Gate,
    /// Stop after this long, such as 30s
    #[arg(long, value_name = "TIME", value_parser = values::duration, help_heading = "Output")]
    duration: Option<Duration>,
    /// How to show attempts
    #[arg(short, long, value_name = "FORMAT", help_heading = "Output")]
    output: Option<Format>,
    /// Also record everything to this new file, for `kptrace replay`
    #[arg(short, long, value_name = "FILE", help_heading = "Output")]
    write: Option<PathBuf>,
    /// Serve Prometheus metrics at this address, such as 127.0.0.1:9469
    #[arg(long, value_name = "ADDR", value_parser = listening_address, help_heading = "Output")]
    metrics: Option<SocketAddr>,
    /// Trace on this node, through the API server; repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',', help_heading = "Cluster")]
    #[arg(conflicts_with_all = ["all_nodes", "file", "no_api"])]
    node: Vec<SmolStr>,
    #[command(flatten)]
    nodes: Nodes,
    #[command(flatten)]
    sources: Sources,
    #[command(flatten)]
    evidence: Evidence,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Selection")]
struct SelectionFlags {
    /// The port that the client asks for, or a range; repeatable
    #[arg(short, long, value_name = "N", value_parser = values::ports, value_delimiter = ',')]
    port: Vec<RangeInclusive<u16>>,
    /// Only this protocol [default: both]
    #[arg(long, value_name = "NAME", value_parser = values::protocol(), ignore_case = true)]
    protocol: Option<Protocol>,
    /// A Service's NodePorts, addresses and endpoints; repeatable
    #[arg(short, long, value_name = "[NS/]NAME", value_delimiter = ',')]
    service: Vec<Name>,
    /// Every Service of this namespace, or where the other names are [default for a bare name: the context's]
    #[arg(short, long, value_name = "NS", value_parser = manifest::namespace)]
    namespace: Option<String>,
    /// Only from this pod, or from a workload's as in deploy/front; alone, to any port; repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    from_pod: Vec<Name>,
    /// Only to this pod or a workload's, directly or through a Service; repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    to_pod: Vec<Name>,
    /// Only from or to the pods with these labels, such as app=web
    #[arg(short = 'l', long, value_name = "LABELS")]
    selector: Option<String>,
    /// Only from these clients
    #[arg(long, value_name = "CIDR", value_parser = values::network, value_delimiter = ',')]
    from: Vec<IpNet>,
    /// Not from these clients, such as a load balancer's health checks
    #[arg(long, value_name = "CIDR", value_parser = values::network, value_delimiter = ',')]
    not_from: Vec<IpNet>,
    /// Only to these addresses; alone, on any port
    #[arg(long, value_name = "CIDR", value_parser = values::network, value_delimiter = ',')]
    to: Vec<IpNet>,
}

impl SelectionFlags {
    async fn into_request(self, sources: &Sources) -> Result<Request> {
        let Self { port: ports, protocol, service, namespace, from_pod, to_pod, selector, from, not_from, to } = self;
        ensure!(
            from.len() + not_from.len() + to.len() <= MAX_NETWORKS as usize,
            "at most {MAX_NETWORKS} networks can be selected"
        );
        let namespace = namespace.map(Into::into);
        let named = Named { namespace, services: service, from_pods: from_pod, to_pods: to_pod, labels: selector };
        let protocols = protocol.map_or(Protocol::FOLLOWED.into(), |only| vec![only]);
        Ok(Request { protocols, ports, from, not_from, to, ..named.select(sources).await? })
    }
}

/// As in Prometheus's own flags, `:9469` is every address. A port alone is the safer loopback.
fn listening_address(text: &str) -> Result<SocketAddr, String> {
    let address = match text.split_once(':') {
        Some(("", port)) => values::port(port).ok().map(|port| (Ipv4Addr::UNSPECIFIED, port).into()),
        Some(("localhost", port)) => values::port(port).ok().map(|port| (Ipv4Addr::LOCALHOST, port).into()),
        Some(_) => text.parse().ok(),
        None => values::port(text).ok().map(|port| (Ipv4Addr::LOCALHOST, port).into()),
    };
    address.ok_or_else(|| "expected an IP address and port, such as 127.0.0.1:9469, [::]:9469 or :9469".into())
}

impl Watch {
    pub async fn run(self) -> Result<()> {
        let mut agents = None;
        let watched = self.watch(&mut agents).await;
        if let Some(agents) = agents {
            agents.dismiss().await;
        }
        watched
    }

    async fn watch(self, agents: &mut Option<Agents>) -> Result<()> {
        job_control::never_stop_for_the_terminal();
        let format = Format::choose(self.output)?;
        let reach = self.nodes.reach(self.node, &self.sources)?;
        let may_trace_rules = !self.evidence.forbids_rule_trace();
        let request = self.selection.into_request(&self.sources).await?;
        // Opening a pipe waits for its reader, which Ctrl-C must be able to end.
        let write = self.write.as_deref();
        let recorder = write.filter(|_| reach.is_none()).map(Recorder::create).transpose()?;
        let cluster_recorder = write.filter(|_| reach.is_some()).map(ClusterRecorder::create).transpose()?;
        let metrics = self.metrics.map(Metrics::serve).transpose()?;
        let mut signals = Signals::catch()?;
        // A limit on the size of files then gives an error, as a full disk does, and not sudden death.
        let _file_too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
        let starting = async {
            let Some(reach) = &reach else {
                return Tracing::start(&request, self.sources, self.evidence).await.map(Source::Node);
            };
            let wants_everything = format == Format::Pcapng || cluster_recorder.is_some();
            let request = Request { wants_everything, has_connections: true, ..with_evidence(request, &self.evidence) };
            let agents = agents.insert(Agents::find(&reach.credentials, reach.flags.clone()).await?);
            let fleet =
                Fleet::start(agents.roster(&reach.nodes).await?, request, Work::Watch(cluster_recorder)).await?;
            Ok(Source::Cluster(fleet.into()))
        };
        let source = tokio::select! {
            source = starting => source?,
            () = signals.received() => return Ok(()),
        };
        let origin = if reach.is_some() { Origin::Cluster } else { Origin::Live };
        let mut feed = Feed::start(self.gate, format, origin, may_trace_rules)?;
        feed.metrics = metrics;
        let signalled = signals.received();
        let traced = match source {
            Source::Node(tracing) => tracing.run(recorder, &mut feed, signalled, self.duration).await,
            Source::Cluster(fleet) => {
                client::watch::watch(*fleet, &mut feed, signalled, self.duration, format != Format::Tui).await
            }
        };
        let impatience = async {
            signals.received().await;
            sleep(READER_PATIENCE).await;
        };
        let shown = tokio::select! {
            shown = feed.close() => shown,
            () = impatience => Err(anyhow!("the reader of the output has stalled, so the last records are lost")),
        };
        traced.and(shown)
    }
}

enum Source {
    Node(Tracing),
    Cluster(Box<Fleet>),
}
