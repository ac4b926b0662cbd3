//! `kptrace watch`.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, anyhow};
use host::evidence::Evidence;
use kubernetes::Sources;
use model::report::Status;
use output::{Feed, Format, Gate, Metrics, Origin, job_control};
use recording::{ClusterRecorder, FlightRecorder, Keep, Recorder};
use remote::{Agents, Fleet, Work};
use smol_str::SmolStr;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};
use wire::protocol::Request;

use super::{
    here::Tracing,
    nodes::{Nodes, with_evidence},
    selection::SelectionFlags,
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
    /// Serve Prometheus metrics at this address, such as 127.0.0.1:9469
    #[arg(long, value_name = "ADDR", value_parser = listening_address, help_heading = "Output")]
    metrics: Option<SocketAddr>,
    /// Also record everything to this new file, for `kptrace replay`; a name that ends in .zst is compressed
    #[arg(short, long, value_name = "FILE", help_heading = "Recording")]
    write: Option<PathBuf>,
    /// Which attempts to record
    #[arg(long, value_name = "WHAT", default_value = "all", requires = "write", help_heading = "Recording")]
    keep: Keep,
    /// Record in pieces, and delete the oldest to stay within this size, such as 50MB
    #[arg(long, value_name = "SIZE", value_parser = values::size, requires = "write", help_heading = "Recording")]
    rotate: Option<u64>,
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

/// As in Prometheus's own flags, `:9469` is every address. A port alone is the safer loopback.
fn listening_address(text: &str) -> Result<SocketAddr, String> {
    let address = match text.split_once(':') {
        Some(("", port)) => values::port(port).ok().map(|port| (Ipv4Addr::UNSPECIFIED, port).into()),
        Some(("localhost", port)) => values::port(port).ok().map(|port| (Ipv4Addr::LOCALHOST, port).into()),
        // A manifest cannot know its address's family, so brackets are allowed around IPv4 too.
        Some(_) => text.parse().or_else(|_| text.replace(['[', ']'], "").parse()).ok(),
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
        let format = Format::choose(self.output, &self.gate)?;
        let reach = self.nodes.reach(self.node, &self.sources)?;
        let may_trace_rules = !self.evidence.forbids_rule_trace();
        let request = self.selection.into_request(&self.sources).await?;
        // Opening a pipe waits for its reader, which Ctrl-C must be able to end.
        let is_flight = self.keep == Keep::Failures || self.rotate.is_some();
        let flight = self.write.as_deref().filter(|_| is_flight);
        let flight = flight.map(|path| FlightRecorder::create(path, self.keep, self.rotate)).transpose()?;
        let write = self.write.as_deref().filter(|_| !is_flight);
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
            let wants_everything = format == Format::Pcapng || self.write.is_some();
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
        let notices = feed.notices();
        let tell = move |event| _ = notices.send(Status { time: jiff::Timestamp::now(), node: host::name(), event });
        let flight = flight.map(|recorder| recorder.start(reach.is_some(), tell.clone())).transpose()?;
        feed.recorder = flight.as_ref().map(|recording| Box::new(recording.input()) as _);
        let signalled = signals.received();
        let traced = match source {
            Source::Node(tracing) => tracing.run(recorder, &mut feed, signalled, self.duration).await,
            Source::Cluster(fleet) => {
                client::watch::watch(*fleet, &mut feed, signalled, self.duration, format != Format::Tui).await
            }
        };
        let recorded = flight.map_or(Ok(()), |recording| recording.finish()).map_err(|last_word| {
            tell(last_word);
            anyhow!("the recording is not whole")
        });
        let impatience = async {
            signals.received().await;
            sleep(READER_PATIENCE).await;
        };
        let shown = tokio::select! {
            shown = feed.close() => shown,
            () = impatience => Err(anyhow!("the reader of the output has stalled, so the last records are lost")),
        };
        traced.and(recorded).and(shown)
    }
}

enum Source {
    Node(Tracing),
    Cluster(Box<Fleet>),
}
