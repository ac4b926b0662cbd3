//! What the records add up to, in bounded memory. It knows nothing of the terminal.

mod group;
mod history;
mod rows;
mod tracing;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashMap;
use jiff::Timestamp;
use model::{
    culprit::{self, Answer, Failure},
    report::{Record, Repeats, Report},
};
use smol_str::SmolStr;

pub use group::{Fate, Fault, Group, Key, Target};
pub use history::{BUCKETS, Timeline};
pub use rows::{Row, Subject, Tally, causes, endpoints, services};
pub use tracing::{Api, Tracing};

/// So many failed attempts are kept, and so many others, so that healthy traffic flushes no failure.
pub const KEPT: usize = 500;
pub const MAX_GROUPS: usize = 2048;
/// A port scan must leave room for the Services.
pub const MAX_PORT_GROUPS: usize = 128;
/// More than the engine keeps open, so it is reached only if closing records were lost.
const MAX_OPEN: usize = 100_000;

pub struct Stats {
    /// Whether a replay has been read to its end.
    pub is_complete: bool,
    pub tracing: Tracing,
    pub groups: Vec<Group>,
    pub timeline: Timeline,
    indices: HashMap<Key, usize>,
    port_groups: usize,
    /// Where each open attempt is counted, so that a revision can take it back.
    open: HashMap<SmolStr, Place>,
    failed: BTreeMap<u64, Attempt>,
    others: BTreeMap<u64, Attempt>,
    attempts: u64,
}

#[derive(Clone, Copy)]
struct Place {
    number: u64,
    group: usize,
    time: Timestamp,
    took: Option<Duration>,
}

#[derive(Clone)]
pub struct Attempt {
    /// Attempts are numbered in the order of their first reports.
    pub number: u64,
    /// An index into the groups.
    pub group: usize,
    pub report: Arc<Report>,
}

/// The stats at one moment.
pub struct Snapshot {
    pub is_complete: bool,
    pub tracing: Tracing,
    pub timeline: Timeline,
    pub groups: Vec<Group>,
    /// Newest first.
    pub attempts: Vec<Attempt>,
}

impl Stats {
    pub fn new(is_replay: bool) -> Self {
        Self {
            is_complete: false,
            tracing: Tracing::default(),
            groups: Vec::new(),
            timeline: Timeline::new(is_replay),
            indices: HashMap::default(),
            port_groups: 0,
            open: HashMap::default(),
            failed: BTreeMap::new(),
            others: BTreeMap::new(),
            attempts: 0,
        }
    }

    pub fn add(&mut self, record: Record) {
        match record {
            Record::Attempt(report) => self.count(report),
            Record::Closed(report) => self.close(report),
            Record::Repeats(Repeats { time, example, attempts, times }) => {
                self.advance(time);
                let index = self.group_for(&example);
                let group = &mut self.groups[index];
                group.attempts = group.attempts.saturating_add_signed(attempts);
                group.history.add(self.timeline.bucket(time), attempts);
                group.times.merge(&times);
            }
            Record::Status(status) => {
                self.advance(status.time);
                self.tracing.add(status);
            }
        }
    }

    /// A live view's time goes on to `now` while no record comes. A replay's is that of its records.
    pub fn snapshot(&self, now: Timestamp) -> Snapshot {
        let mut attempts: Vec<_> = self.failed.values().chain(self.others.values()).cloned().collect();
        attempts.sort_by_key(|attempt| attempt.number);
        attempts.reverse();
        Snapshot {
            is_complete: self.is_complete,
            tracing: self.tracing.clone(),
            timeline: self.timeline.at(now),
            groups: self.by_culprit(),
            attempts,
        }
    }

    /// The groups, each with the culprit that its failures share with the others.
    pub fn by_culprit(&self) -> Vec<Group> {
        let failure = |group: &Group| {
            Failure::of(&group.latest).filter(|_| group.attempts > 0 && group.key.target != Target::Others)
        };
        let answered = self.groups.iter().filter(|group| group.attempts > 0);
        let answers: Vec<_> = answered.filter_map(|group| Answer::of(&group.latest)).collect();
        let culprits = culprit::shared(self.groups.iter().filter_map(failure), &answers);
        let mut groups = self.groups.clone();
        for group in &mut groups {
            if let Some((failure, fault)) = failure(group).zip(group.key.fault.as_mut()) {
                fault.culprit.clone_from(&culprits[&failure]);
            }
        }
        groups
    }

    fn count(&mut self, report: Arc<Report>) {
        self.advance(report.time);
        let number = match self.open.remove(&report.id) {
            Some(earlier) => self.take_back(earlier, &report.id),
            None => {
                self.attempts += 1;
                self.attempts
            }
        };
        let group = self.group_for(&report);
        self.groups[group].count(&report, self.timeline.bucket(report.time));
        if self.open.len() >= MAX_OPEN {
            self.open.retain(|_, place| self.attempts - place.number < MAX_OPEN as u64 / 2);
        }
        self.open.insert(report.id.clone(), Place { number, group, time: report.time, took: report.answer_time() });
        let kept = if report.cause.is_some() { &mut self.failed } else { &mut self.others };
        kept.insert(number, Attempt { number, group, report });
        if kept.len() > KEPT {
            kept.pop_first();
        }
    }

    /// Returns the attempt's number.
    fn take_back(&mut self, place: Place, id: &str) -> u64 {
        let group = &mut self.groups[place.group];
        group.take_back(self.timeline.bucket(place.time), place.took);
        let kept = if group.key.fault.is_some() { &mut self.failed } else { &mut self.others };
        kept.remove(&place.number);
        if group.latest.id == id
            && let Some(other) = kept.values().rev().find(|attempt| attempt.group == place.group)
        {
            group.latest = other.report.clone();
        }
        place.number
    }

    fn close(&mut self, report: Arc<Report>) {
        let Some(place) = self.open.remove(&report.id) else { return };
        // They differ only if the revision was lost on its way here.
        if self.groups[place.group].key.fate != Fate::of(&report) {
            self.open.insert(report.id.clone(), place);
            self.count(report.clone());
            self.open.remove(&report.id);
            return;
        }
        let group = &mut self.groups[place.group];
        if group.latest.id == report.id {
            group.latest = report.clone();
        }
        if let Some(attempt) = self.failed.get_mut(&place.number).or(self.others.get_mut(&place.number)) {
            attempt.report = report;
        }
    }

    fn group_for(&mut self, report: &Arc<Report>) -> usize {
        let key = Key::of(report);
        if let Some(&index) = self.indices.get(&key) {
            return index;
        }
        let is_port = matches!(key.target, Target::Port(_));
        let is_full = self.groups.len() >= MAX_GROUPS || is_port && self.port_groups >= MAX_PORT_GROUPS;
        self.port_groups += usize::from(is_port && !is_full);
        *self.indices.entry(if is_full { key.among_others() } else { key }).or_insert_with_key(|key| {
            self.groups.push(Group::new(key.clone(), report.clone()));
            self.groups.len() - 1
        })
    }

    fn advance(&mut self, time: Timestamp) {
        for _ in 0..self.timeline.include(time) {
            self.groups.iter_mut().for_each(|group| group.history.coarsen());
        }
    }
}
