//! Joins what several nodes say into one record for each attempt.
//!
//! Parts are joined by the SYN's sequence number and its chain of rewrites, never by time. Time only
//! says how long a part waits for the others, and whether a node that saw nothing was looking.
//! Like the engine it has no I/O and no clock, so a recording replays as its watch went.

mod chain;
mod compose;
mod coverage;
mod shelf;
#[cfg(test)]
mod tests;
mod transit;
mod witness;

use std::{sync::Arc, time::Duration};

pub use coverage::Coverage;
use foldhash::HashMap;
use jiff::Timestamp;
use smol_str::SmolStr;
pub use witness::Timing;

use self::{
    chain::Part,
    shelf::{Shelf, StoryId},
    transit::Finding,
    witness::{REPORT_DELAY, WitnessId, Witnesses},
};
use crate::{
    report::{CauseCode, Outcome, Record, Report, Status, StatusEvent},
    time::Moment,
};

/// How long a part is kept back for another node's, which that node may take 3 s to report.
const HOLD: Duration = Duration::from_secs(5);
/// Past this many bytes of open attempts, the oldest close early.
const MAX_WEIGHT: usize = 96 << 20;
/// Of those that worked, about as many as one node's engine keeps. More would not fit in a processor's cache.
const MAX_HEALTHY: usize = 1024;
/// More than the nodes keep open, so it is reached only if their closing messages were lost.
const MAX_CLOSED_EARLY: usize = 1 << 18;

/// What one node has to say.
#[derive(Debug)]
pub enum Said {
    /// `is_asked` is false for a SYN that was followed only in case another node's attempt leads to it.
    Attempt {
        report: Arc<Report>,
        is_asked: bool,
    },
    Closed {
        id: SmolStr,
        syns: u32,
    },
    Status(Status),
    Coverage(Coverage),
    /// All that the node said before the merge's moment `from` has been heard, and between `from` and
    /// `to` its clock read `clock`.
    Progress {
        clock: Timestamp,
        from: Moment,
        to: Moment,
    },
    /// It has taken no new attempt since its last progress.
    Stopped,
}

pub struct Merge {
    witnesses: Witnesses,
    shelf: Shelf,
    /// The parts that there was no room to keep, and that their node may still revise.
    closed_early: HashMap<(WitnessId, SmolStr), Counted>,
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
        let (shelf, closed_early, now, records) = Default::default();
        Self { witnesses: Witnesses::new(nodes), shelf, closed_early, now, max_weight: MAX_WEIGHT, records }
    }

    pub fn hear(&mut self, node: usize, now: Moment, said: Said) {
        self.now = self.now.max(now);
        let id = WitnessId(node);
        let witness = &mut self.witnesses[id];
        match said {
            // Alone, such a revision would replace the whole attempt, and count it again.
            Said::Attempt { report, .. }
                if self.closed_early.get(&(id, report.id.clone())) == Some(&Counted::of(&report)) => {}
            Said::Attempt { report, is_asked } => {
                let part = Part::new(id, witness, report, is_asked, self.now);
                let (story, absorbed) = self.shelf.add(part);
                absorbed.into_iter().for_each(|report| self.close(id, report));
                self.review(story, false);
                self.make_room();
            }
            Said::Closed { id: attempt, syns } => {
                self.closed_early.remove(&(id, attempt.clone()));
                if let Some(story) = self.shelf.close_part(id, attempt, syns, self.now) {
                    self.review(story, false);
                }
            }
            Said::Status(status) => self.status(id, status),
            Said::Coverage(coverage) => self.witnesses.cover(id, coverage, self.now),
            Said::Progress { clock, from, to } => witness.progress(clock, from, to),
            Said::Stopped => witness.stop(),
        }
    }

    pub fn tick(&mut self, now: Moment) {
        self.now = self.now.max(now);
        for story in self.shelf.due_by(self.now) {
            self.review(story, false);
        }
    }

    /// Whether a tick could cause a record.
    pub fn is_waiting(&self) -> bool {
        self.shelf.has_waiting()
    }

    /// Reports and closes what is still open, and gives each node's `end`.
    pub fn finish(&mut self) {
        self.tick(self.now);
        while let Some(story) = self.shelf.oldest() {
            self.review(story, true);
        }
        self.records.extend(self.witnesses.last_words().map(Record::Status));
    }

    fn status(&mut self, id: WitnessId, status: Status) {
        self.witnesses[id].note(&status, self.now);
        match status.event {
            // Its counts are known only when every attempt that it began has closed.
            StatusEvent::End { .. } => {}
            // In a cluster most nodes see nothing of most attempts.
            StatusEvent::Silence { .. } if !self.witnesses.are_all_silent() => {}
            _ => self.records.push(Record::Status(status)),
        }
    }

    /// Shows the story if it is ready and has changed, and closes it if it is over or must be.
    fn review(&mut self, id: StoryId, is_last_chance: bool) {
        let Some(story) = self.shelf.get(id) else { return };
        let chain = chain::order(&story.parts);
        let (head, tail) = (chain[0], chain[chain.len() - 1]);
        let is_orphan = head.may_follow_another(&self.witnesses);
        let is_early = |part: &Part| !is_last_chance && self.now < part.heard_at + HOLD;
        let blame = compose::blame(&chain);
        let finding = story.finding.clone().or_else(|| transit::find(&chain, blame, &self.witnesses, &self.shelf));
        let is_pending = matches!(finding, Some(Finding::Pending(_)));
        let is_held = is_orphan && story.shown.is_none() && is_early(head)
            || is_pending && (is_early(head) || is_early(tail))
            || finding.is_none() && is_early(tail) && tail.has_successor(&self.witnesses) && story.shown.is_none();
        let is_closed = story.parts.iter().all(|part| part.closed_at.is_some());
        let is_over = is_last_chance || is_closed && !is_held;
        let is_news =
            !is_held && story.is_asked() && (story.is_changed || story.finding.is_none() && finding.is_some());
        let report = is_news.then(|| compose::report(&chain, blame, finding.as_ref(), &self.witnesses));
        let testimonies =
            chain.iter().filter(|_| is_pending).map(|part| (part.last_step.to + REPORT_DELAY).max(self.now));
        let holds = [head, tail].into_iter().filter(|part| is_held && is_early(part)).map(|part| part.heard_at + HOLD);
        let due = testimonies.chain(holds).min();
        let (first, syns) = (head.witness, head.syns);
        if is_over && is_orphan {
            // Its other part may yet come, and must not be taken for a SYN that never arrived.
            self.witnesses[first].doubt(head.heard_at);
        }

        if let Some(story) = self.shelf.get_mut(id) {
            story.finding = finding.filter(|_| !is_pending);
            self.records.extend(report.and_then(|report| story.show(report)).map(Record::Attempt));
            self.shelf.weigh(id);
        }
        if is_over {
            if let Some(mut report) = self.shelf.remove(id) {
                if report.syns != syns {
                    Arc::make_mut(&mut report).syns = syns;
                }
                self.close(first, report);
            }
        } else {
            self.shelf.schedule(id, due);
        }
    }

    fn close(&mut self, first: WitnessId, report: Arc<Report>) {
        let earlier = self.closed_early.get(&(first, report.id.clone()));
        self.witnesses[first].count(&report, earlier.map(|earlier| earlier.cause.is_some()));
        self.records.push(Record::Closed(report));
    }

    /// Attempts that worked go first, since nothing more is likely to be said of them.
    fn make_room(&mut self) {
        while self.shelf.weight() > self.max_weight || self.shelf.healthy_count() > MAX_HEALTHY {
            let Some(id) = self.shelf.oldest_healthy().or_else(|| self.shelf.oldest()) else { return };
            let parts = self.shelf.get(id).map_or(&[][..], |story| &story.parts);
            for part in parts.iter().filter(|part| part.report.outcome != Outcome::Answered) {
                self.witnesses[part.witness].doubt(self.now);
            }
            let open = parts.iter().filter(|part| part.closed_at.is_none());
            let open: Vec<_> =
                open.map(|part| ((part.witness, part.report.id.clone()), Counted::of(&part.report))).collect();
            self.review(id, true);
            if self.closed_early.len() >= MAX_CLOSED_EARLY {
                self.closed_early.clear();
            }
            self.closed_early.extend(open);
        }
    }
}
