//! News about the tracing itself.

use std::fmt;

use jiff::Timestamp;
use smol_str::SmolStr;

use crate::{culprit::Finding, net::Protocol};

/// News about the tracing itself.
#[derive(Clone, Debug)]
pub struct Status {
    pub time: Timestamp,
    pub node: SmolStr,
    pub event: StatusEvent,
}

#[derive(Clone, Debug)]
pub enum StatusEvent {
    Start(Setup),
    End {
        attempts: u64,
        failures: u64,
        lost: Loss,
    },
    Lost {
        lost: Loss,
    },
    /// The hooks or the rule trace have been given up or added, or could not be.
    Evidence(EvidenceChange),
    ApiBack,
    ApiLost {
        reason: String,
    },
    /// A recording that is being written or replayed is not whole.
    RecordingLost {
        reason: String,
        /// At the end of a watch, how many packet events and rule hits were not given to the file.
        observations: Option<u64>,
    },
    /// The node is not being traced, or its reports have stopped coming.
    NodeLost {
        problem: NodeProblem,
        reason: String,
    },
    /// A node that was slow or lost answers again.
    NodeBack,
    /// At the end of a cluster's trace.
    Culprit(Box<Finding>),
    /// No SYN has been seen since the start.
    Silence {
        summary: String,
        hints: Vec<String>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum NodeProblem {
    Down,
    Slow,
    Forbidden,
    Version,
    NoAgent,
    Failed,
}

/// What is being watched, and with which evidence.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Setup {
    pub protocols: Vec<Protocol>,
    pub version: String,
    pub kernel: String,
    /// In words.
    pub selection: String,
    /// The ports selected one by one, as opposed to by range or Service.
    pub ports: Vec<u16>,
    /// Where knowledge of Services comes from, in words.
    pub services: String,
    /// Whether netfilter programs bracket each hook.
    pub hooks: bool,
    /// Whether the kernel's nft trace is on.
    pub rule_trace: bool,
    /// The backend of kube-proxy's rules, or `ipvs`, if either was found.
    pub proxy_mode: Option<String>,
}

/// The evidence that there is from now on.
#[derive(Clone, Debug)]
pub struct EvidenceChange {
    pub hooks: bool,
    pub rule_trace: bool,
    pub reason: String,
}

impl Setup {
    /// "TCP handshakes and UDP flows".
    pub fn traffic(&self) -> String {
        let words = |protocol: &Protocol| if *protocol == Protocol::Udp { "UDP flows" } else { "TCP handshakes" };
        crate::text::list(self.protocols.iter().map(words))
    }

    /// "TCP and UDP".
    pub fn protocol_names(&self) -> String {
        crate::text::list(self.protocols.iter().map(|protocol| protocol.name()))
    }

    /// "SYN or datagram".
    pub fn requests(&self) -> String {
        Vec::from_iter(self.protocols.iter().map(|protocol| protocol.request())).join(" or ")
    }

    pub fn apply(&mut self, change: &EvidenceChange) {
        (self.hooks, self.rule_trace) = (change.hooks, change.rule_trace);
    }

    /// "devices, drops, hooks and rules".
    pub fn evidence(&self) -> String {
        let sources =
            [Some("devices"), Some("drops"), self.hooks.then_some("hooks"), self.rule_trace.then_some("rules")];
        crate::text::list(sources.into_iter().flatten())
    }
}

/// What could not be kept.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Loss {
    /// Packet events that did not fit in the ring buffer, or for which a probe was skipped.
    pub events: u64,
    /// Selected SYNs and datagrams that came faster than they could be read, and were not followed at all.
    pub syns: u64,
    /// Times that the nft trace overflowed its socket.
    pub rule_traces: u64,
    /// Records that a slow reader of the output had no room for.
    pub records: u64,
    /// Packets that netfilter's programs saw and a tracepoint missed.
    pub skipped_tracepoints: u64,
    /// Attempts that were judged, or forgotten, before their time for lack of memory.
    pub closed_early: u64,
    /// Established connections that the kernel side had no room for, or had to forget.
    pub connections: u64,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = [
            (self.syns, "SYN"),
            (self.events, "kernel event"),
            (self.rule_traces, "rule-trace burst"),
            (self.records, "output record"),
            (self.skipped_tracepoints, "tracepoint event"),
            (self.closed_early, "open attempt"),
            (self.connections, "established connection"),
        ];
        let lost = kinds
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, kind)| crate::text::count(count as usize, kind));
        f.write_str(&crate::text::list(lost))
    }
}

impl std::ops::AddAssign for Loss {
    fn add_assign(&mut self, more: Self) {
        self.events = self.events.saturating_add(more.events);
        self.syns = self.syns.saturating_add(more.syns);
        self.rule_traces = self.rule_traces.saturating_add(more.rule_traces);
        self.records = self.records.saturating_add(more.records);
        self.skipped_tracepoints = self.skipped_tracepoints.saturating_add(more.skipped_tracepoints);
        self.closed_early = self.closed_early.saturating_add(more.closed_early);
        self.connections = self.connections.saturating_add(more.connections);
    }
}
