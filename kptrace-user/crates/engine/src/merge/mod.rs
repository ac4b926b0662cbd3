//! Joins what several nodes say into one record for each attempt.
//!
//! Parts are joined by the SYN's sequence number and its chain of rewrites, never by time. Time only
//! says how long a part waits for the others, and whether a node that saw nothing was looking.
//! Like the engine it has no I/O and no clock, so a recording replays as its watch went.

mod chain;
mod compose;
mod culprit;
#[cfg(test)]
mod culprit_tests;
mod node_coverage;
mod open_attempts;
#[cfg(test)]
mod tests;
mod transit;

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use model::{
    report::{CauseCode, Outcome, Record, Report, Status, StatusEvent},
    said::Said,
    time::Moment,
};
use smol_str::SmolStr;

use self::{
    chain::Part,
    culprit::Tally,
    node_coverage::{NodeId, Nodes, REPORT_DELAY},
    open_attempts::{OpenAttempts, OpenId},
    transit::Finding,
};

pub use node_coverage::Timing;

/// How long a part is kept back for another node's, which that node may take 3 s to report.
const HOLD: Duration = Duration::from_secs(5);
/// Past this many bytes of open attempts, the oldest close early.
const MAX_WEIGHT: usize = 96 << 20;
/// Of those that worked, about as many as one node's engine keeps. More would not fit in a processor's cache.
const MAX_HEALTHY: usize = 1024;
/// More than the nodes keep open, so it is reached only if their closing messages were lost.
const MAX_CLOSED_EARLY: usize = 1 << 18;

pub struct Merge {
    nodes: Nodes,
    open_attempts: OpenAttempts,
    /// The parts that there was no room to keep, and that their node may still revise.
    closed_early: HashMap<(NodeId, SmolStr), Counted>,
    tally: Tally,
    now: Moment,
    max_weight: usize,
    /// For the caller to take.
    pub records: Vec<Record>,
}

/// What a part had come to when its attempt was counted.
#[derive(Clone, Copy, PartialEq)]
struct Counted {
    outcome: Outcome,
    cause: Option<CauseCode>,
}

impl Counted {
    fn of(report: &Report) -> Self {
        Self { outcome: report.outcome, cause: report.cause.as_ref().map(|cause| cause.code) }
    }
}

impl Merge {
    /// [`Self::hear`] knows each node by its place among these.
    pub fn new(nodes: impl IntoIterator<Item = (SmolStr, Timing)>) -> Self {
        let (open_attempts, closed_early, tally, now, records) = Default::default();
        Self { nodes: Nodes::new(nodes), open_attempts, closed_early, tally, now, max_weight: MAX_WEIGHT, records }
    }

    /// Takes in a node that has joined the cluster. Its place is the next.
    pub fn add_node(&mut self, name: SmolStr) {
        self.nodes.add(name, Timing::Measured);
    }

    pub fn hear(&mut self, node: usize, now: Moment, said: Said) {
        self.now = self.now.max(now);
        let id = NodeId(node);
        let node = &mut self.nodes[id];
        match said {
            // Alone, such a revision would replace the whole attempt, and count it again.
            Said::Attempt { report, .. }
                if self.closed_early.get(&(id, report.id.clone())) == Some(&Counted::of(&report)) => {}
            Said::Attempt { report, is_asked } => {
                let part = Part::new(id, node, report, is_asked, self.now);
                let (merged, absorbed) = self.open_attempts.add(part);
                absorbed.into_iter().for_each(|report| self.close(id, report));
                self.review(merged, false);
                self.make_room();
            }
            Said::Closed { id: attempt, syns } => {
                self.closed_early.remove(&(id, attempt.clone()));
                if let Some(merged) = self.open_attempts.close_part(id, attempt, syns, self.now) {
                    self.review(merged, false);
                }
            }
            Said::Status(status) => self.status(id, status),
            Said::Coverage(coverage) => self.nodes.cover(id, coverage, self.now),
            Said::Progress { clock, from, to } => node.progress(clock, from, to),
            Said::Stopped => node.stop(),
        }
    }

    pub fn tick(&mut self, now: Moment) {
        self.now = self.now.max(now);
        for merged in self.open_attempts.due_by(self.now) {
            self.review(merged, false);
        }
    }

    /// Whether a tick could cause a record.
    pub fn is_waiting(&self) -> bool {
        self.open_attempts.has_waiting()
    }

    /// Reports and closes what is still open, and gives the culprits and each node's `end`.
    pub fn finish(&mut self) {
        self.tick(self.now);
        while let Some(merged) = self.open_attempts.oldest() {
            self.review(merged, true);
        }
        self.records.extend(self.tally.statuses().into_iter().chain(self.nodes.last_words()).map(Record::Status));
    }

    fn status(&mut self, id: NodeId, status: Status) {
        self.nodes[id].note(&status, self.now);
        match status.event {
            // Its counts are known only when every attempt that it began has closed.
            StatusEvent::End { .. } => {}
            // In a cluster most nodes see nothing of most attempts.
            StatusEvent::Silence { .. } if !self.nodes.are_all_silent() => {}
            _ => self.records.push(Record::Status(status)),
        }
    }

    /// Shows the attempt if it is ready and has changed, and closes it if it is over or must be.
    fn review(&mut self, id: OpenId, is_last_chance: bool) {
        let Some(merged) = self.open_attempts.get(id) else { return };
        let chain = chain::order(&merged.parts);
        let (head, tail) = (chain[0], chain[chain.len() - 1]);
        let is_orphan = head.may_follow_another(&self.nodes);
        let is_early = |part: &Part| !is_last_chance && self.now < part.heard_at + HOLD;
        let blame = compose::blame(&chain);
        let finding = merged.finding.clone().or_else(|| transit::find(&chain, blame, &self.nodes, &self.open_attempts));
        let is_pending = matches!(finding, Some(Finding::Pending(_)));
        let is_held = is_orphan && merged.shown.is_none() && is_early(head)
            || is_pending && (is_early(head) || is_early(tail))
            || finding.is_none() && is_early(tail) && tail.has_successor(&self.nodes) && merged.shown.is_none();
        let is_closed = merged.parts.iter().all(|part| part.closed_at.is_some());
        let is_over = is_last_chance || is_closed && !is_held;
        let is_news =
            !is_held && merged.is_asked() && (merged.is_changed || merged.finding.is_none() && finding.is_some());
        let report = is_news.then(|| compose::report(&chain, blame, finding.as_ref(), &self.nodes));
        let deadlines =
            chain.iter().filter(|_| is_pending).map(|part| (part.last_step.to + REPORT_DELAY).max(self.now));
        let holds = [head, tail].into_iter().filter(|part| is_held && is_early(part)).map(|part| part.heard_at + HOLD);
        let due = deadlines.chain(holds).min();
        let (first, syns) = (head.node, head.syns);
        if is_over && is_orphan {
            // Its other part may yet come, and must not be taken for a SYN that never arrived.
            self.nodes[first].doubt(head.heard_at);
        }

        if let Some(merged) = self.open_attempts.get_mut(id) {
            merged.finding = finding.filter(|_| !is_pending);
            self.records.extend(report.and_then(|report| merged.show(report)).map(Record::Attempt));
            self.open_attempts.weigh(id);
        }
        if is_over {
            if let Some(mut report) = self.open_attempts.remove(id) {
                if report.syns != syns {
                    Arc::make_mut(&mut report).syns = syns;
                }
                self.close(first, report);
            }
        } else {
            self.open_attempts.schedule(id, due);
        }
    }

    fn close(&mut self, first: NodeId, report: Arc<Report>) {
        let had_failed = self.closed_early.get(&(first, report.id.clone())).map(|earlier| earlier.cause.is_some());
        self.nodes[first].count(&report, had_failed);
        if had_failed != Some(true) {
            self.tally.add(&report);
        }
        self.records.push(Record::Closed(report));
    }

    /// Attempts that worked go first, since nothing more is likely to be said of them.
    fn make_room(&mut self) {
        while self.open_attempts.weight() > self.max_weight || self.open_attempts.healthy_count() > MAX_HEALTHY {
            let Some(id) = self.open_attempts.oldest_healthy().or_else(|| self.open_attempts.oldest()) else { return };
            let parts = self.open_attempts.get(id).map_or(&[][..], |merged| &merged.parts);
            for part in
                parts.iter().filter(|part| part.report.outcome != Outcome::Answered && !part.report.is_one_way())
            {
                self.nodes[part.node].doubt(self.now);
            }
            let open = parts.iter().filter(|part| part.closed_at.is_none());
            let open: Vec<_> =
                open.map(|part| ((part.node, part.report.id.clone()), Counted::of(&part.report))).collect();
            self.review(id, true);
            if self.closed_early.len() >= MAX_CLOSED_EARLY {
                self.closed_early.clear();
            }
            self.closed_early.extend(open);
        }
    }
}
