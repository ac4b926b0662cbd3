//! What kptrace says: the one set of types behind every output.

mod cause;
mod codes;
mod status;
mod step;

use std::{fmt, sync::Arc, time::Duration};

use jiff::Timestamp;
use smol_str::SmolStr;

use crate::{
    dns::ResponseCode,
    facts::{
        ObjectName,
        cluster::Source,
        node::Process,
        rules::{Backend, TableFamily},
    },
    histogram::Histogram,
    net::{Address, Protocol},
};

pub use self::{cause::*, codes::*, status::*, step::*};

/// What the engine hands to an output.
#[derive(Clone, Debug)]
pub enum Record {
    /// An attempt whose fate is known. A later one with the same id supersedes it.
    Attempt(Arc<Report>),
    /// The last word on an attempt: the same story, with its final count of SYNs.
    Closed(Arc<Report>),
    Status(Status),
    Repeats(Repeats),
}

/// Attempts without a cause, of which a flight recording has only the number.
#[derive(Clone, Debug)]
pub struct Repeats {
    pub time: Timestamp,
    /// One that had the same destination, endpoint and outcome.
    pub example: Arc<Report>,
    /// Negative if more were counted earlier, and have failed since.
    pub attempts: i64,
    /// Of any attempts since the last that had these.
    pub times: Histogram,
}

/// One connection attempt, or one UDP flow.
#[derive(Clone, Debug)]
pub struct Report {
    pub id: SmolStr,
    /// When its first SYN was seen.
    pub time: Timestamp,
    pub node: SmolStr,
    pub protocol: Protocol,
    pub syns: u32,
    /// The SYN's sequence number, which every node on its way sees.
    pub sequence: Option<u32>,
    /// `None` in TCP.
    pub udp: Option<UdpFlow>,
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
    /// The client, if it is a pod of the node that first saw the attempt.
    pub client_pod: Option<Pod>,
    pub listener: Option<Process>,
    pub cause: Option<Cause>,
    pub rule: Option<Rule>,
    pub ipvs: Option<Ipvs>,
    pub notes: Vec<Note>,
    pub path: Vec<Step>,
    /// Where several nodes saw it, what each did, in the order in which the SYN reached them.
    pub hops: Vec<Hop>,
}

/// What only a UDP flow has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UdpFlow {
    /// From its client, up to the latest that was followed.
    pub datagrams: u32,
    /// `None` if silence is no fault.
    pub expects_reply: Option<ExpectsReply>,
    pub dns_response: Option<ResponseCode>,
}

/// Why a datagram should have a reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExpectsReply {
    Dns,
    EarlierReply,
}

/// One node's share of an attempt, as that node alone would tell it.
#[derive(Clone, Debug, PartialEq)]
pub struct Hop {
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

    /// Whether it is a UDP flow that nothing stopped, and that needs no reply.
    pub fn is_one_way(&self) -> bool {
        let needs_no_reply = self.udp.is_some_and(|udp| udp.expects_reply.is_none());
        needs_no_reply && self.outcome == Outcome::Unanswered && self.cause.is_none()
    }

    pub fn has_worked(&self) -> bool {
        self.outcome == Outcome::Answered && self.cause.is_none() || self.is_one_way()
    }

    /// How long its client waited for the answer, as far as the node can tell: from the first SYN on.
    pub fn answer_time(&self) -> Option<Duration> {
        let last_try = self.reply_microseconds.filter(|_| self.outcome == Outcome::Answered)?;
        Some(self.time_before_last_try() + Duration::from_micros(last_try))
    }

    /// From its first SYN until the one that its path shows.
    pub fn time_before_last_try(&self) -> Duration {
        let first_step = self.path.first().filter(|_| self.syns > 1);
        first_step.and_then(|step| self.time.duration_until(step.time).try_into().ok()).unwrap_or_default()
    }

    pub fn has_note(&self, code: NoteCode) -> bool {
        self.notes.iter().any(|note| note.code == code)
    }

    /// Whether `--failures` shows it.
    pub fn is_failure(&self) -> bool {
        self.cause.is_some() || self.dns_error().is_some()
    }

    /// The cause, if the connection failed after its handshake.
    pub fn late_cause(&self) -> Option<&Cause> {
        self.cause.as_ref().filter(|cause| cause.phase == Phase::Established)
    }

    /// Whether it tells only of a connection's later life, since the handshake has another record or was not seen.
    pub fn is_without_handshake(&self) -> bool {
        (self.protocol, self.syns, self.outcome) == (Protocol::Tcp, 0, Outcome::Answered)
    }

    /// How many steps at the start of its path are those of the handshake, or of the datagram and its reply.
    pub fn handshake_steps(&self) -> usize {
        let answer = self.path.iter().rposition(|step| step.packet == StepPacket::SynAck);
        match answer.filter(|_| self.outcome == Outcome::Answered) {
            _ if self.is_without_handshake() => 0,
            Some(last) => last + 1,
            None => self.path.len(),
        }
    }

    /// SERVFAIL, REFUSED and the like, which are the server's own answer.
    pub fn dns_error(&self) -> Option<ResponseCode> {
        self.udp?.dns_response.filter(|code| code.is_error())
    }

    /// Whether a reader of one would learn nothing that matters from the other.
    pub fn tells_same_story(&self, other: &Self) -> bool {
        let cause = |report: &Self| report.cause.as_ref().map(|cause| (cause.code, cause.certainty, cause.direction));
        (self.outcome, self.dnat, cause(self)) == (other.outcome, other.dnat, cause(other))
            && (self.blamed_node(), &self.hops) == (other.blamed_node(), &other.hops)
            && (&self.service, &self.pod, &self.listener) == (&other.service, &other.pod, &other.listener)
            && (&self.rule, &self.ipvs, &self.client_pod) == (&other.rule, &other.ipvs, &other.client_pod)
            && (&self.notes, self.is_one_way()) == (&other.notes, other.is_one_way())
    }

    /// The node that its cause is about.
    pub fn blamed_node(&self) -> &SmolStr {
        self.cause.as_ref().and_then(|cause| cause.node.as_ref()).unwrap_or(&self.node)
    }

    /// Whether that node also took the SYN from its client, and so knows the Service and the best fix.
    pub fn has_failed_on_entry(&self) -> bool {
        let is_first =
            self.hops.iter().find(|hop| hop.dnat.is_some()).is_none_or(|hop| hop.node == *self.blamed_node());
        self.cause.is_some() && is_first
    }

    /// Whether it ended inside a client's pod.
    pub fn has_failed_in_client(&self) -> bool {
        let is_dropped_there = |step: &Step| step.scope == Scope::ClientPod && step.verdict == StepVerdict::Dropped;
        self.path.iter().any(is_dropped_there) || self.path.is_empty() && self.client_pod.is_some()
    }

    /// "master1 → master2".
    pub fn route(&self) -> String {
        match self.hops.is_empty() {
            true => self.node.to_string(),
            false => self.hops.iter().map(|hop| hop.node.as_str()).collect::<Vec<_>>().join(" → "),
        }
    }

    /// One word for how it went. A SYN-ACK that left is no success if there is a cause.
    pub fn headline(&self) -> &'static str {
        match self.outcome {
            Outcome::Answered if self.late_cause().is_some() => "BROKEN",
            Outcome::Answered if self.is_without_handshake() => "ESTABLISHED",
            Outcome::Answered if self.cause.is_some() => "FAULTY",
            Outcome::Answered if self.dns_error().is_some() => "DNS-ERROR",
            Outcome::Answered => "ANSWERED",
            Outcome::Unanswered if self.is_one_way() => "ONE-WAY",
            Outcome::Refused => "REFUSED",
            Outcome::Dropped => "DROPPED",
            Outcome::Unanswered => "UNANSWERED",
            Outcome::Unknown => "UNKNOWN",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HandledBy {
    Dnat,
    Listener,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Answered,
    Refused,
    Dropped,
    Unanswered,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Service {
    pub name: ObjectName,
    pub port_name: Option<SmolStr>,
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

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pod {
    pub name: ObjectName,
    pub node: Option<SmolStr>,
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pod {}", self.name.name)?;
        self.node.as_ref().map_or(Ok(()), |node| write!(f, " on {node}"))
    }
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub backend: Backend,
    pub family: TableFamily,
    pub table: SmolStr,
    pub chain: SmolStr,
    pub policy: bool,
    pub position: Option<usize>,
    pub handle: Option<u64>,
    pub comment: Option<String>,
    pub text: Option<String>,
    /// Whether it translated the SYN, as opposed to stopping a packet.
    pub is_translation: bool,
    /// The rules around it, itself included, by position.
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
#[derive(Clone, Debug, PartialEq)]
pub struct Ipvs {
    pub virtual_service: Address,
    pub scheduler: String,
    pub server: Option<Address>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Note {
    pub code: NoteCode,
    pub summary: String,
}
