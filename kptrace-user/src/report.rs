//! What kptrace says: the one set of types behind every output. Their serialised form is the JSON
//! output, which scripts depend on, so a field may be added but never changed or removed.

mod schema;

use std::{fmt, sync::Arc};

use bytes::Bytes;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

pub use crate::diagnose::{CauseCode, NoteCode};
use crate::{
    facts::{
        ObjectName,
        cluster::Source,
        node::Process,
        rules::{Backend, TableFamily},
    },
    net::{Address, Hook, Mark},
    observation::TunnelKind,
};

/// What the engine hands to an output.
#[derive(Clone, Debug)]
pub enum Record {
    /// An attempt whose fate is known. A later one with the same id supersedes it.
    Attempt(Arc<Report>),
    /// The last word on an attempt: the same story, with its final count of SYNs.
    Closed(Arc<Report>),
    Status(Status),
}

/// One connection attempt.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Report {
    #[schemars(with = "String")]
    pub id: SmolStr,
    /// When its first SYN was seen.
    #[schemars(schema_with = "schema::time")]
    pub time: Timestamp,
    #[schemars(with = "String")]
    pub node: SmolStr,
    pub protocol: &'static str,
    pub syns: u32,
    /// The SYN's sequence number, which every node on its way sees.
    pub sequence: Option<u32>,
    pub client: Address,
    pub destination: Address,
    pub dnat: Option<Address>,
    pub snat: Option<Address>,
    pub handled_by: HandledBy,
    pub outcome: Outcome,
    /// From the last SYN's arrival until its reply left.
    pub reply_microseconds: Option<u64>,
    pub service: Option<Service>,
    pub pod: Option<Pod>,
    #[schemars(schema_with = "schema::process")]
    pub listener: Option<Process>,
    pub cause: Option<Cause>,
    pub rule: Option<Rule>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ipvs: Option<Ipvs>,
    pub notes: Vec<Note>,
    pub path: Vec<Step>,
    /// Where several nodes saw it, what each did, in the order in which the SYN reached them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hops: Vec<Hop>,
}

/// One node's share of an attempt, as that node alone would tell it.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Hop {
    #[schemars(with = "String")]
    pub node: SmolStr,
    pub client: Address,
    pub destination: Address,
    pub dnat: Option<Address>,
    pub snat: Option<Address>,
    pub outcome: Outcome,
}

impl Report {
    /// What changed the SYN's destination, in a word.
    pub fn translator(&self) -> &'static str {
        if self.ipvs.is_some() { "IPVS" } else { "DNAT" }
    }

    /// Whether a reader of one would learn nothing that matters from the other.
    pub fn tells_same_story(&self, other: &Self) -> bool {
        let cause = |report: &Self| report.cause.as_ref().map(|cause| (cause.code, cause.certainty, cause.direction));
        (self.outcome, self.dnat, cause(self)) == (other.outcome, other.dnat, cause(other))
            && (self.blamed_node(), &self.hops) == (other.blamed_node(), &other.hops)
            && (&self.service, &self.pod, &self.listener) == (&other.service, &other.pod, &other.listener)
            && (&self.rule, &self.ipvs) == (&other.rule, &other.ipvs)
            && self.notes == other.notes
    }

    /// The node that its cause is about.
    pub fn blamed_node(&self) -> &SmolStr {
        self.cause.as_ref().and_then(|cause| cause.node.as_ref()).unwrap_or(&self.node)
    }

    /// One word for how it went. A SYN-ACK that left is no success if there is a cause.
    pub fn headline(&self) -> &'static str {
        match self.outcome {
            Outcome::Answered if self.cause.is_some() => "FAULTY",
            Outcome::Answered => "ANSWERED",
            Outcome::Refused => "REFUSED",
            Outcome::Dropped => "DROPPED",
            Outcome::Unanswered => "UNANSWERED",
            Outcome::Unknown => "UNKNOWN",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum HandledBy {
    Dnat,
    Listener,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Answered,
    Refused,
    Dropped,
    Unanswered,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Service {
    #[serde(flatten)]
    #[schemars(schema_with = "schema::object_name")]
    pub name: ObjectName,
    #[schemars(with = "Option<String>")]
    pub port_name: Option<SmolStr>,
    #[schemars(schema_with = "schema::source")]
    pub source: Source,
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.port_name {
            Some(port) => write!(f, "{}:{port}", self.name),
            None => self.name.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Pod {
    #[serde(flatten)]
    #[schemars(schema_with = "schema::object_name")]
    pub name: ObjectName,
    #[schemars(with = "Option<String>")]
    pub node: Option<SmolStr>,
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pod {}", self.name.name)?;
        self.node.as_ref().map_or(Ok(()), |node| write!(f, " on {node}"))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Cause {
    #[schemars(schema_with = "schema::code")]
    pub code: CauseCode,
    pub certainty: Certainty,
    pub direction: Direction,
    /// In an attempt that several nodes saw, the one that the cause and its fix are about.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub node: Option<SmolStr>,
    /// The hook inside which the packet was dropped.
    pub hook: Option<Hook>,
    pub summary: String,
    pub evidence: Vec<String>,
    pub fix: Fix,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Certainty {
    Observed,
    Inferred,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Request,
    Reply,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Fix {
    pub summary: String,
    /// For a shell. kptrace never runs it.
    pub command: Option<String>,
    pub undo: Option<String>,
    /// Whether the command's effect survives a reboot or a kube-proxy sync.
    pub persistence: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Rule {
    #[schemars(schema_with = "schema::backend")]
    pub backend: Backend,
    #[schemars(schema_with = "schema::table_family")]
    pub family: TableFamily,
    #[schemars(with = "String")]
    pub table: SmolStr,
    #[schemars(with = "String")]
    pub chain: SmolStr,
    pub policy: bool,
    pub position: Option<usize>,
    pub handle: Option<u64>,
    pub comment: Option<String>,
    pub text: Option<String>,
    /// Whether it translated the SYN, as opposed to stopping a packet.
    #[serde(skip)]
    pub is_translation: bool,
    /// The rules around it, itself included, by position.
    #[serde(skip)]
    pub neighbours: Vec<(usize, String)>,
}

impl PartialEq for Rule {
    /// The neighbours are left out: a change to them is no change to the story.
    fn eq(&self, other: &Self) -> bool {
        (self.family, &self.table, &self.chain, self.handle, &self.text)
            == (other.family, &other.table, &other.chain, other.handle, &other.text)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.backend, self.table, self.chain)?;
        match (self.position, self.handle) {
            (Some(position), _) => write!(f, " rule {position}"),
            (None, Some(handle)) => write!(f, " handle {handle}"),
            (None, None) => Ok(()),
        }
    }
}

/// What IPVS did with the SYN, where it translates in place of a rule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ipvs {
    pub virtual_service: Address,
    pub scheduler: String,
    pub server: Option<Address>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Note {
    #[schemars(schema_with = "schema::code")]
    pub code: NoteCode,
    pub summary: String,
}

/// A packet at one place on its path, as it was when it left that place.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Step {
    #[schemars(schema_with = "schema::time")]
    pub time: Timestamp,
    /// In an attempt that several nodes saw, the one that saw this step, by whose clock it is timed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub node: Option<SmolStr>,
    pub scope: Scope,
    pub place: StepPlace,
    pub packet: StepPacket,
    pub verdict: StepVerdict,
    #[schemars(with = "Option<String>")]
    pub in_device: Option<SmolStr>,
    #[schemars(with = "Option<String>")]
    pub out_device: Option<SmolStr>,
    /// For an ICMP error, the source and destination of the SYN that it quotes.
    pub source: Address,
    pub destination: Address,
    pub mark: Mark,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<StepTunnel>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub icmp: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub drop_reason: Option<SmolStr>,
    /// The packet's headers, from its first IP header on.
    #[serde(skip)]
    pub headers: Bytes,
}

/// Whose network namespace a step is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    Node,
    Pod,
    ClientPod,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum StepPlace {
    Received,
    Sent,
    /// A drop outside any hook that kptrace can see.
    Kernel,
    #[serde(untagged)]
    Hook(Hook),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum StepPacket {
    Syn,
    SynAck,
    Reset,
    IcmpError,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum StepVerdict {
    Passed,
    Dropped,
    /// It entered the hook and neither came out nor was dropped, as with IPVS, NFQUEUE or a bridge.
    Taken,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepTunnel {
    pub kind: TunnelKind,
    pub source: Address,
    pub destination: Address,
}

/// News about the tracing itself.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    #[schemars(schema_with = "schema::time")]
    pub time: Timestamp,
    #[schemars(with = "String")]
    pub node: SmolStr,
    #[serde(flatten)]
    pub event: StatusEvent,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "kebab-case")]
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
        /// At the end of a watch, how many sightings and rule hits were not given to the file.
        observations: Option<u64>,
    },
    /// The node is not being traced, or its reports have stopped coming.
    NodeLost {
        problem: NodeProblem,
        reason: String,
    },
    /// A node that was slow answers again.
    NodeBack,
    /// No SYN has been seen since the start.
    Silence {
        summary: String,
        hints: Vec<String>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "kebab-case")]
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Setup {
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
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct EvidenceChange {
    pub hooks: bool,
    pub rule_trace: bool,
    pub reason: String,
}

impl Setup {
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Loss {
    /// Sightings that did not fit in the ring buffer, or for which a probe was skipped.
    pub events: u64,
    /// Selected SYNs that came faster than they could be read, and were not followed at all.
    pub syns: u64,
    /// Times that the nft trace overflowed its socket.
    pub rule_traces: u64,
    /// Records that a slow reader of the output had no room for.
    pub records: u64,
    /// Packets that netfilter's programs saw and a tracepoint missed.
    #[serde(default)]
    // The schema must not require what the first release did not write.
    #[schemars(skip_serializing_if = "schema::is_zero")]
    pub skipped_tracepoints: u64,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = [
            (self.syns, "SYN"),
            (self.events, "kernel event"),
            (self.rule_traces, "rule-trace burst"),
            (self.records, "output record"),
            (self.skipped_tracepoints, "tracepoint event"),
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
    }
}
