//! Counts the attempts that a flight recording does not keep.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};
use model::{
    histogram::Histogram,
    net::{Address, Protocol},
    report::{Outcome, Pod, Report, Service},
};
use smol_str::SmolStr;
use wire::{
    Frozen,
    recording::flight::{Line, Stored},
};

/// The times take many times the room of the counts.
const TIMES_INTERVAL: SignedDuration = SignedDuration::from_mins(1);
const MAX_KINDS: usize = 4096;
/// More than a watch keeps open, so it is reached only if closing records were lost.
const MAX_OPEN: usize = 100_000;

#[derive(PartialEq, Eq, Hash)]
struct Kind(SmolStr, Protocol, Address, Option<Address>, Option<Service>, Option<Pod>, Outcome, bool);

#[derive(Default)]
pub struct Counts {
    /// Those whose examples this piece has.
    numbers: HashMap<Kind, u16>,
    attempts: BTreeMap<u16, i64>,
    times: BTreeMap<u16, Histogram>,
    times_written: Timestamp,
    /// An attempt is counted as soon as it is reported, so one that is revised must be taken back.
    open: HashMap<SmolStr, Arc<Report>>,
}

impl Kind {
    fn of(it: &Report) -> Self {
        Self(
            it.node.clone(),
            it.protocol,
            it.destination,
            it.dnat,
            it.service.clone(),
            it.pod.clone(),
            it.outcome,
            it.has_worked(),
        )
    }
}

impl Counts {
    pub fn add(&mut self, report: &Arc<Report>, out: &mut Vec<u8>) {
        let is_new = !self.take_back(&report.id, out);
        if self.open.len() == MAX_OPEN {
            self.open.clear();
        }
        self.open.insert(report.id.clone(), report.clone());
        let number = self.count(report, 1, out);
        report
            .answer_time()
            .into_iter()
            .filter(|_| is_new)
            .for_each(|time| self.times.entry(number).or_default().add(time));
    }

    /// Returns whether it had been counted.
    pub fn take_back(&mut self, id: &str, out: &mut Vec<u8>) -> bool {
        self.open.remove(id).map(|earlier| self.count(&earlier, -1, out)).is_some()
    }

    pub fn close(&mut self, id: &str) {
        self.open.remove(id);
    }

    fn count(&mut self, report: &Report, attempts: i64, out: &mut Vec<u8>) -> u16 {
        let kind = Kind::of(report);
        if self.numbers.len() == MAX_KINDS && !self.numbers.contains_key(&kind) {
            self.finish(report.time, out);
        }
        let free = self.numbers.len() as u16;
        let number = *self.numbers.entry(kind).or_insert_with(|| {
            let example = Report { path: Vec::new(), rule: None, notes: Vec::new(), ..report.clone() };
            Line::Example(free, Stored::new(&example)).write(out);
            free
        });
        *self.attempts.entry(number).or_default() += attempts;
        number
    }

    pub fn write(&mut self, time: Timestamp, out: &mut Vec<u8>) {
        let mut times = Vec::new();
        if self.times_written.duration_until(time).abs() >= TIMES_INTERVAL {
            self.times_written = time;
            times.extend(std::mem::take(&mut self.times).iter().map(|(number, it)| (*number, Frozen::from_model(it))));
        }
        let attempts: Vec<_> =
            std::mem::take(&mut self.attempts).into_iter().filter(|(_, count)| *count != 0).collect();
        if !attempts.is_empty() || !times.is_empty() {
            let time = Timestamp::from_millisecond(time.as_millisecond()).unwrap_or(time);
            Line::Counts { time, attempts, times }.write(out);
        }
    }

    /// Writes all that it holds, and forgets its numbers.
    pub fn finish(&mut self, time: Timestamp, out: &mut Vec<u8>) {
        self.times_written = Timestamp::MIN;
        self.write(time, out);
        self.numbers.clear();
    }
}
