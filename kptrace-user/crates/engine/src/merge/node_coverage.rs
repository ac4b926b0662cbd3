//! What is known of each node's tracing: since when, of what, with which holes, and up to when.

use std::{
    net::IpAddr,
    ops::{Index, IndexMut},
    time::Duration,
};

use foldhash::HashMap;
use jiff::Timestamp;
use model::{
    coverage::Coverage,
    net::Protocol,
    net::{Address, Tuple},
    report::{Loss, NodeProblem, Report, Status, StatusEvent},
    time::Moment,
};
use smol_str::SmolStr;

/// A node reports a SYN within this time: a second for its answer, and two for the facts.
pub const REPORT_DELAY: Duration = Duration::from_millis(3200);
/// Longer than a packet takes between two nodes.
const TRANSIT: Duration = Duration::from_millis(200);

/// How well a node's times can be compared with the others'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timing {
    /// Not at all.
    Unknown,
    /// By its own clock, which nothing confirms.
    Assumed,
    /// By messages or packets that both sides saw.
    Measured,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub usize);

/// The earliest and the latest that something can have happened, in the merge's time.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub from: Moment,
    pub to: Moment,
}

/// What a node's having reported nothing is worth.
pub enum Silence {
    /// It would have reported the packet by now.
    Conclusive,
    Pending,
    /// Why it is worth nothing, as the rest of a sentence about the node.
    Inconclusive(String),
}

pub struct NodeCoverage {
    pub name: SmolStr,
    pub timing: Timing,
    pub coverage: Option<Coverage>,
    ports_since: Moment,
    addresses_since: HashMap<Address, Moment>,
    began: Option<Moment>,
    stopped: Option<Moment>,
    /// Its latest progress.
    reading: Option<(Timestamp, Span)>,
    /// Up to when something that it saw may be missing.
    doubted: Option<Moment>,
    is_gone: bool,
    is_silent: bool,
    end: Option<Status>,
    /// For the `end` of a node that gave none.
    last_status: Option<Timestamp>,
    lost: Loss,
    attempts: u64,
    failures: u64,
}

pub struct Nodes {
    all: Vec<NodeCoverage>,
    by_name: HashMap<SmolStr, Vec<NodeId>>,
    by_address: HashMap<IpAddr, Vec<NodeId>>,
}

impl NodeCoverage {
    fn new(name: SmolStr, timing: Timing) -> Self {
        let (coverage, ports_since, addresses_since, began, stopped, reading, doubted) = Default::default();
        let (is_gone, is_silent, end, last_status, lost, attempts, failures) = Default::default();
        Self {
            name,
            timing,
            coverage,
            ports_since,
            addresses_since,
            began,
            stopped,
            reading,
            doubted,
            is_gone,
            is_silent,
            end,
            last_status,
            lost,
            attempts,
            failures,
        }
    }

    pub fn progress(&mut self, clock: Timestamp, from: Moment, to: Moment) {
        self.reading = Some((clock, Span { from: from.max(self.heard()), to }));
    }

    fn heard(&self) -> Moment {
        self.reading.map_or(Moment(0), |(_, span)| span.from)
    }

    pub fn stop(&mut self) {
        self.stopped = self.stopped.or(Some(self.heard()));
    }

    pub fn doubt(&mut self, up_to: Moment) {
        self.doubted = self.doubted.max(Some(up_to));
    }

    pub fn note(&mut self, status: &Status, now: Moment) {
        self.last_status = Some(status.time);
        match &status.event {
            // A new agent vouches for nothing that came before it.
            StatusEvent::Start(_) if self.is_gone => {
                (self.began, self.stopped, self.end, self.is_gone) = (Some(now), None, None, false);
            }
            StatusEvent::Start(_) => self.began = self.began.or(Some(now)),
            StatusEvent::Silence { .. } => self.is_silent = true,
            StatusEvent::Lost { lost } => {
                self.lost += *lost;
                if (Loss { rule_traces: 0, ..*lost }) != Loss::default() {
                    self.doubt(now);
                }
            }
            StatusEvent::RecordingLost { .. } => self.doubt(now),
            StatusEvent::NodeLost { problem, .. } => self.is_gone |= *problem != NodeProblem::Slow,
            StatusEvent::End { .. } => {
                self.stop();
                self.end = Some(status.clone());
            }
            _ => {}
        }
    }

    /// `had_failed` is given for an attempt that has been counted already.
    pub fn count(&mut self, report: &Report, had_failed: Option<bool>) {
        self.attempts += u64::from(had_failed.is_none() && !report.is_without_handshake());
        self.failures =
            (self.failures + u64::from(report.cause.is_some())).saturating_sub(u64::from(had_failed == Some(true)));
    }

    /// When its clock read `time`, given that this was said by `now`.
    pub fn span_of(&self, time: Timestamp, now: Moment) -> Span {
        let Some((clock, span)) = self.reading else { return Span { from: Moment(0), to: now } };
        let shift = (time.as_nanosecond() - clock.as_nanosecond()).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        let shifted = |moment: Moment| Moment(moment.0.saturating_add_signed(shift)).min(now);
        Span { from: shifted(span.from), to: shifted(span.to) }
    }

    /// Whether more attempts may come from it.
    pub fn is_talking(&self) -> bool {
        self.began.is_some() && !self.is_gone && self.end.is_none()
    }

    /// Since when a SYN with this tuple has been selected, if it is.
    pub fn selects_since(&self, protocol: Protocol, tuple: Tuple) -> Option<Moment> {
        let coverage = self
            .coverage
            .as_ref()
            .filter(|coverage| coverage.protocols.contains(&protocol) && coverage.selects(tuple))?;
        let by_port = coverage.has_port(tuple.destination.port).then_some(self.ports_since);
        by_port.into_iter().chain(self.addresses_since.get(&tuple.destination).copied()).min()
    }

    /// Of a packet that was sent to it at that time.
    pub fn silence_about(&self, sent: Span) -> Silence {
        let inconclusive = |why: &str| Silence::Inconclusive(why.into());
        let has_stopped = self.stopped.is_some_and(|stopped| stopped < sent.to + TRANSIT);
        if self.timing == Timing::Unknown {
            inconclusive("has a clock that could not be compared with the others")
        } else if self.began.is_none_or(|began| began > sent.from) || has_stopped {
            inconclusive("was not being traced at that time")
        } else if self.doubted.is_some_and(|doubted| doubted >= sent.from) {
            inconclusive("may have seen more than could be kept")
        } else if self.end.is_some() || self.heard() >= sent.to + REPORT_DELAY {
            Silence::Conclusive
        } else if self.is_gone {
            inconclusive("was lost before it could report")
        } else {
            Silence::Pending
        }
    }
}

impl Nodes {
    pub fn new(nodes: impl IntoIterator<Item = (SmolStr, Timing)>) -> Self {
        let mut all = Self { all: Vec::new(), by_name: HashMap::default(), by_address: HashMap::default() };
        nodes.into_iter().for_each(|(name, timing)| all.add(name, timing));
        all
    }

    pub fn add(&mut self, name: SmolStr, timing: Timing) {
        self.by_name.entry(name.clone()).or_default().push(NodeId(self.all.len()));
        self.all.push(NodeCoverage::new(name, timing));
    }

    pub fn cover(&mut self, id: NodeId, coverage: Coverage, now: Moment) {
        let node = &mut self.all[id.0];
        let earlier = node.coverage.take().unwrap_or_default();
        for ip in &earlier.own {
            if let Some(owners) = self.by_address.get_mut(ip) {
                owners.retain(|owner| *owner != id);
                if owners.is_empty() {
                    self.by_address.remove(ip);
                }
            }
        }
        coverage.own.iter().for_each(|ip| self.by_address.entry(*ip).or_default().push(id));
        let has_other_networks = (&earlier.from, &earlier.to) != (&coverage.from, &coverage.to);
        if has_other_networks {
            node.addresses_since.clear();
        }
        if earlier.ports != coverage.ports || has_other_networks {
            node.ports_since = now;
        }
        let since = |address: &Address| (*address, node.addresses_since.get(address).copied().unwrap_or(now));
        node.addresses_since = coverage.addresses.iter().map(since).collect();
        node.coverage = Some(coverage);
    }

    /// A node may have several, if it was recorded more than once.
    pub fn named(&self, name: &str) -> &[NodeId] {
        self.by_name.get(name).map_or(&[], Vec::as_slice)
    }

    /// None for an address that several nodes have, such as that of Docker's bridge.
    pub fn owning(&self, ip: IpAddr) -> &[NodeId] {
        let owners = self.by_address.get(&ip).map_or(&[][..], Vec::as_slice);
        if owners.iter().all(|owner| self[*owner].name == self[owners[0]].name) { owners } else { &[] }
    }

    pub fn has_several_nodes(&self) -> bool {
        self.by_name.len() > 1
    }

    pub fn are_all_silent(&self) -> bool {
        self.all.iter().all(|node| node.is_silent || node.is_gone)
    }

    /// An attempt is counted for the first node that saw it.
    pub fn last_words(&mut self) -> impl Iterator<Item = Status> {
        self.all.iter_mut().filter(|node| node.began.is_some()).filter_map(|node| {
            let event = StatusEvent::End { attempts: node.attempts, failures: node.failures, lost: node.lost };
            Some(Status { time: node.last_status?, node: node.name.clone(), event })
        })
    }
}

impl Index<NodeId> for Nodes {
    type Output = NodeCoverage;

    fn index(&self, id: NodeId) -> &NodeCoverage {
        &self.all[id.0]
    }
}

impl IndexMut<NodeId> for Nodes {
    fn index_mut(&mut self, id: NodeId) -> &mut NodeCoverage {
        &mut self.all[id.0]
    }
}
