//! `kptrace watch`.

use std::{
    net::{Ipv4Addr, SocketAddr},
    ops::RangeInclusive,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use ipnet::IpNet;
use kptrace_ebpf::selection::MAX_NETWORKS;
use kubernetes::Sources;
use linux::{evidence::Evidence, probes::Networks};
use model::{coverage::Coverage, facts::ObjectName, report::Status};
use output::{Feed, Format, Gate, Metrics, Origin, job_control};
use recording::{ClusterRecorder, Recorder};
use remote::Fleet;
use smol_str::SmolStr;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};
use wire::protocol::Request;

use super::{nodes::Nodes, signals::Signals, values};
use crate::commands::{
    agent::request,
    watch::{Options, Selection, Session, cluster},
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
    /// Trace on this node, through the API server and kptrace's DaemonSet; repeatable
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
    /// A Service's NodePorts, addresses and endpoints; repeatable
    #[arg(short, long, value_name = "NS/NAME", value_delimiter = ',')]
    service: Vec<ObjectName>,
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
    fn into_selection(self) -> Result<Selection> {
        let Self { port, service, from, not_from, to } = self;
        ensure!(
            from.len() + not_from.len() + to.len() <= MAX_NETWORKS as usize,
            "at most {MAX_NETWORKS} networks can be selected"
        );
        Ok(Selection {
            ports: port,
            services: service,
            networks: Networks { from, not_from, to },
            ..Selection::default()
        })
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
        job_control::never_stop_for_the_terminal();
        let format = Format::choose(self.output)?;
        let reach = self.nodes.reach(self.node, &self.sources)?;
        let may_trace_rules = !self.evidence.forbids_rule_trace();
        let options =
            Options { selection: self.selection.into_selection()?, sources: self.sources, evidence: self.evidence };
        // Opening a pipe waits for its reader, which Ctrl-C must be able to end.
        let write = self.write.as_deref();
        let recorder = write.filter(|_| reach.is_none()).map(Recorder::create).transpose()?;
        let cluster_recorder = write.filter(|_| reach.is_some()).map(ClusterRecorder::create).transpose()?;
        let metrics = self.metrics.map(Metrics::serve).transpose()?;
        let mut signals = Signals::catch()?;
        // A limit on the size of files then gives an error, as a full disk does, and not sudden death.
        let _file_too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
        let starting = async {
            let Some(reach) = &reach else { return Ok(Source::Node(Session::start(options).await?.into())) };
            let wants_everything = format == Format::Pcapng || cluster_recorder.is_some();
            let request = Request { wants_everything, ..request::new(options.selection, &options.evidence) };
            Fleet::start(reach, request, cluster_recorder).await.map(|fleet| Source::Cluster(fleet.into()))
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
            Source::Node(session) => trace(*session, recorder, &mut feed, signalled, self.duration).await,
            Source::Cluster(fleet) => {
                cluster::watch(*fleet, &mut feed, signalled, self.duration, format != Format::Tui).await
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
    Node(Box<Session>),
    Cluster(Box<Fleet>),
}

async fn trace(
    session: Session,
    mut recorder: Option<Recorder>,
    feed: &mut Feed,
    signalled: impl Future<Output = ()>,
    duration: Option<Duration>,
) -> Result<()> {
    let (notices, node) = (feed.notices(), session.start.node.clone());
    let tell = |event| _ = notices.send(Status { time: jiff::Timestamp::now(), node: node.clone(), event });
    if let Some(recorder) = &mut recorder {
        let addresses = session.selected.borrow().asked.addresses.iter().copied().collect();
        recorder.begin(&session.start, Some(Coverage { addresses, ..session.coverage.clone() }));
    }
    let stop = async {
        tokio::select! {
            () = signalled => {}
            () = sleep(duration.unwrap_or_default()), if duration.is_some() => {}
        }
    };
    let record = |input: &_| recorder.iter_mut().filter_map(|recorder| recorder.record(input)).for_each(tell);
    let traced = session.run(feed, stop, record).await;
    let recorded = recorder.map_or(Ok(()), Recorder::finish).map_err(|last_word| {
        tell(last_word);
        anyhow!("the recording is not whole")
    });
    traced.and(recorded)
}
