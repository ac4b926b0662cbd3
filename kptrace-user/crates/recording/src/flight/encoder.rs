//! Turns records into the lines of a flight recording's pieces.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use foldhash::HashMap;
use jiff::Timestamp;
use model::report::{NoteCode, Record, Report, Setup, Status, StatusEvent};
use smol_str::SmolStr;
use wire::{
    Frozen,
    recording::flight::{Header, Line, Stored},
};

use super::{Keep, counts::Counts};

/// More than a watch keeps open, so it is reached only if closing records were lost.
const MAX_OPEN: usize = 100_000;

pub struct Encoder {
    /// Whole lines, for the caller to take.
    pub bytes: Vec<u8>,
    keep: Keep,
    header: Header,
    setups: BTreeMap<SmolStr, Setup>,
    /// The open attempts that are kept, each as this piece has it.
    kept: HashMap<SmolStr, Weak<Report>>,
    counts: Counts,
}

impl Encoder {
    /// Begins the first piece.
    pub fn new(keep: Keep, node: SmolStr, is_of_cluster: bool, now: Timestamp) -> Self {
        let header = Header { node, is_of_cluster, run: now, piece: 0, time: now, starts: Vec::new() };
        let (bytes, setups, kept, counts) = Default::default();
        let mut encoder = Self { bytes, keep, header, setups, kept, counts };
        encoder.begin(now);
        encoder
    }

    pub fn begin(&mut self, time: Timestamp) {
        let start = |(node, setup): (&SmolStr, &Setup)| {
            Frozen::from_model(&Status { time, node: node.clone(), event: StatusEvent::Start(setup.clone()) })
        };
        self.header.starts = self.setups.iter().map(start).collect();
        (self.header.piece, self.header.time) = (self.header.piece + 1, time);
        self.header.write(&mut self.bytes);
        self.kept.values_mut().for_each(|report| *report = Weak::new());
    }

    pub fn end(&mut self, time: Timestamp) {
        self.counts.finish(time, &mut self.bytes);
        Line::End { time }.write(&mut self.bytes);
    }

    pub fn add_counts(&mut self, now: Timestamp) {
        self.counts.write(now, &mut self.bytes);
    }

    pub fn add(&mut self, record: &Record) {
        let line = match record {
            Record::Attempt(report) if !self.is_kept(report) => return self.counts.add(report, &mut self.bytes),
            Record::Attempt(report) => {
                self.counts.take_back(&report.id, &mut self.bytes);
                if self.kept.len() == MAX_OPEN {
                    self.kept.clear();
                }
                self.kept.insert(report.id.clone(), Arc::downgrade(report));
                Line::Attempt(Stored::new(report))
            }
            Record::Closed(report) => match self.kept.remove(&report.id) {
                Some(written) if written.as_ptr() == Arc::as_ptr(report) => Line::Closed(report.id.clone()),
                Some(_) => Line::Last(Stored::new(report)),
                None => return self.counts.close(&report.id),
            },
            Record::Status(status) => {
                match (&status.event, self.setups.get_mut(&status.node)) {
                    (StatusEvent::Start(setup), _) => _ = self.setups.insert(status.node.clone(), setup.clone()),
                    (StatusEvent::Evidence(change), Some(setup)) => setup.apply(change),
                    // A replay gives the totals of the pieces that it has.
                    (StatusEvent::End { .. }, _) => return,
                    _ => {}
                }
                Line::Status(Frozen::from_model(status))
            }
            Record::Repeats(_) => return,
        };
        line.write(&mut self.bytes);
    }

    fn is_kept(&self, report: &Report) -> bool {
        self.keep == Keep::All
            || report.is_failure()
            || report.has_note(NoteCode::Slow)
            || self.kept.contains_key(&report.id)
    }
}
