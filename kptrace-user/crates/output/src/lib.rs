//! The outputs. Each shows records and decides nothing.
//!
//! This crate is internal to kptrace, and may change in any release.

mod community_id;
mod counted;
mod feed;
pub mod job_control;
pub mod json;
mod markdown;
mod metrics;
mod pcapng;
mod siem;
mod slow;
mod stats;
pub mod story;
mod summary;
mod text;
mod tui;

use std::{
    io::{self, BufWriter, IsTerminal, Write},
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use model::report::{EvidenceChange, Record, Status, StatusEvent};

pub use feed::{Feed, Gate, RuleTraceSwitch, Wish};
pub use metrics::Metrics;
pub use summary::Narrowing;

const IDLE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// The interactive view, which is the default on a terminal
    Tui,
    /// A line for each attempt that worked, and the whole story of each that failed
    Text,
    /// One object a line
    Json,
    /// The summary alone, to paste into a ticket
    Markdown,
    /// Elastic Common Schema: one event for each attempt, when it closes
    Ecs,
    /// OCSF Network Activity: one event for each attempt, when it closes
    Ocsf,
    /// The headers at each step, for Wireshark
    Pcapng,
}

/// Where records come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Live,
    Replay,
    /// Agents on other nodes.
    Cluster,
    /// Recordings that are merged, or one of a cluster.
    ClusterReplay,
}

impl Origin {
    fn is_replay(self) -> bool {
        matches!(self, Self::Replay | Self::ClusterReplay)
    }

    fn names_nodes(self) -> bool {
        matches!(self, Self::Cluster | Self::ClusterReplay)
    }
}

/// An output that is a stream of bytes.
trait Stream {
    fn write(&mut self, record: &Record, out: &mut dyn Write) -> io::Result<()>;

    /// No record has come for a while.
    fn idle(&mut self, _out: &mut dyn Write) -> io::Result<()> {
        Ok(())
    }

    /// Whether a [`Feed`] ends it with totals of its own.
    fn has_totals(&self) -> bool {
        false
    }
}

/// Writes nothing, since a summary comes only at the end.
struct Silent;

impl Stream for Silent {
    fn write(&mut self, _: &Record, _: &mut dyn Write) -> io::Result<()> {
        Ok(())
    }

    fn has_totals(&self) -> bool {
        true
    }
}

impl Format {
    /// What the user asked for, or else what suits standard output.
    pub fn choose(asked: Option<Self>, gate: &Gate) -> Result<Self> {
        ensure!(
            !gate.summary || matches!(asked, None | Some(Self::Text | Self::Markdown | Self::Json)),
            "--summary is written as text, markdown or json"
        );
        let is_terminal = io::stdout().is_terminal();
        ensure!(
            !is_terminal || asked != Some(Self::Pcapng),
            "pcapng is binary, and would garble the terminal; redirect it to a file or pipe it to tshark"
        );
        match asked {
            Some(Self::Tui) => tui::require_terminal().map(|()| Self::Tui),
            Some(format) => Ok(format),
            None if !gate.summary && tui::require_terminal().is_ok() && job_control::is_foreground_job() => {
                Ok(Self::Tui)
            }
            None => Ok(Self::Text),
        }
    }

    /// An output that cannot take anything back waits for an attempt's last word.
    fn uses(self, record: &Record) -> bool {
        match record {
            Record::Attempt(report) if matches!(self, Self::Ecs | Self::Ocsf) => {
                report.udp.is_some() && report.cause.is_some() || report.late_cause().is_some()
            }
            Record::Attempt(_) => matches!(self, Self::Tui | Self::Text | Self::Json),
            Record::Closed(_) => self != Self::Json,
            Record::Repeats(_) => self == Self::Tui,
            Record::Status(_) => true,
        }
    }

    /// Shows records until there are no more, or nobody is looking.
    fn show(self, records: &Receiver<Record>, origin: Origin, switch: Option<RuleTraceSwitch>) -> Result<()> {
        match self {
            Self::Tui => tui::show(records, origin.is_replay(), switch),
            Self::Text => {
                write_stream(text::Text::new(story::Look::for_stdout(), origin.names_nodes()), records, origin)
            }
            Self::Markdown => write_stream(Silent, records, origin),
            Self::Json => write_stream(json::Json, records, origin),
            Self::Ecs => write_stream(siem::Ecs::default(), records, origin),
            Self::Ocsf => write_stream(siem::Ocsf::default(), records, origin),
            Self::Pcapng => write_stream(pcapng::Pcapng::new()?, records, origin),
        }
    }
}

fn write_stream(mut stream: impl Stream, records: &Receiver<Record>, origin: Origin) -> Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let (mut attempts, mut failures) = (0, 0);
    let mut write_all = || loop {
        match records.recv_timeout(IDLE) {
            Ok(first) => {
                for record in [first].into_iter().chain(records.try_iter()) {
                    stream.write(&record, &mut out)?;
                    if let Record::Status(status) = &record {
                        out.flush()?;
                        announce(status, origin);
                        if let StatusEvent::End { attempts: more, failures: failed, .. } = status.event {
                            (attempts, failures) = (attempts + more, failures + failed);
                        }
                    }
                }
            }
            Err(RecvTimeoutError::Timeout) => stream.idle(&mut out)?,
            Err(RecvTimeoutError::Disconnected) => return stream.idle(&mut out).and_then(|()| out.flush()),
        }
        out.flush()?;
    };
    let written: io::Result<()> = write_all();
    if attempts > 0 && !stream.has_totals() && io::stderr().is_terminal() {
        host::logging::say(&format!("{}, {failures} with a fault", model::text::count(attempts as usize, "attempt")));
    }
    // Whoever reads a service's log must learn why it ended.
    if !origin.is_replay() && written.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        host::logging::say("the reader of the output has gone, so tracing ends");
    }
    ignore_closed_pipe(written)
}

/// A reader such as `head` leaves when it has enough, which is no failure.
pub fn ignore_closed_pipe(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the output"),
    }
}

/// Says on stderr what a status means.
fn announce(status: &Status, origin: Origin) {
    let say = host::logging::say;
    let node = if origin.names_nodes() { format!("{}: ", status.node) } else { String::new() };
    match &status.event {
        // One line is said for them all, once each has started or failed.
        StatusEvent::Start(_) if origin == Origin::Cluster => {}
        StatusEvent::Start(setup) if origin.is_replay() => say(&format!(
            "replaying {} to {} on {} from {:.0} ({}); Services came from {}",
            setup.traffic(),
            setup.selection,
            status.node,
            status.time,
            setup.evidence(),
            setup.services
        )),
        StatusEvent::Start(setup) => say(&format!(
            "watching {} to {} ({}); Services come from {}",
            setup.traffic(),
            setup.selection,
            setup.evidence(),
            setup.services
        )),
        StatusEvent::ApiLost { reason } | StatusEvent::Evidence(EvidenceChange { reason, .. }) => {
            log::warn!("{node}{reason}")
        }
        StatusEvent::RecordingLost { reason, .. } | StatusEvent::NodeLost { reason, .. } => log::warn!("{reason}"),
        StatusEvent::ApiBack => say(&format!("{node}the API server answers; Services come from it")),
        StatusEvent::NodeBack => say(&format!("{} answers again", status.node)),
        StatusEvent::Lost { lost } => log::warn!("{node}lost {lost}"),
        StatusEvent::Silence { summary, hints } => say(&format!("{summary}. {}", hints.join(" "))),
        StatusEvent::End { .. } | StatusEvent::Culprit(_) => {}
    }
}
