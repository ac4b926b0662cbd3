//! What a whole watch or replay comes to, for `--summary` and for the end of the text output.

mod json;
mod page;
#[cfg(test)]
mod tests;
mod totals;

use std::{collections::HashSet, sync::Arc};

use jiff::Timestamp;
use model::report::{NoteCode, Record, Report, StatusEvent};

use crate::stats::{self, Group, Row, Stats};

/// Past this many faults, only one with a new cause code gets a story.
const STORIES: usize = 20;
const MAX_WARNINGS: usize = 10;

pub struct Summary {
    stats: Stats,
    pub narrowing: Narrowing,
    /// How many attempts were slower than asked.
    slow: u64,
    slowest: Option<Arc<Report>>,
    /// Why the counts may be too low.
    warnings: Vec<String>,
}

/// What a replay has left out.
#[derive(Default)]
pub struct Narrowing {
    /// The selection, in words.
    pub words: Vec<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

impl Default for Summary {
    fn default() -> Self {
        Self { stats: Stats::new(true), narrowing: Narrowing::default(), slow: 0, slowest: None, warnings: Vec::new() }
    }
}

impl Summary {
    pub fn add(&mut self, record: &Record) {
        match record {
            Record::Closed(report) if report.has_note(NoteCode::Slow) => {
                self.slow += 1;
                if self.slowest.as_ref().is_none_or(|slowest| slowest.answer_time() < report.answer_time()) {
                    self.slowest = Some(report.clone());
                }
            }
            Record::Status(status) => {
                if let StatusEvent::RecordingLost { reason, .. } | StatusEvent::NodeLost { reason, .. } = &status.event
                    && self.warnings.len() < MAX_WARNINGS
                {
                    self.warnings.push(reason.clone());
                }
            }
            _ => {}
        }
        self.stats.add(record.clone());
    }

    fn span(&self) -> Option<(Timestamp, Timestamp)> {
        let (first, last) = self.stats.timeline.span?;
        let within = |limit: Option<Timestamp>| limit.map(|limit| limit.clamp(first, last));
        Some((within(self.narrowing.since).unwrap_or(first), within(self.narrowing.until).unwrap_or(last)))
    }
}

/// Each fault, commonest first, and whether it gets a story.
fn faults(groups: &[Group]) -> Vec<(Row, bool)> {
    let mut told = HashSet::new();
    let with_story = |(index, row): (usize, Row)| {
        let is_new = told.insert(row.example.cause.as_ref().map(|cause| cause.code));
        (row, is_new || index < STORIES)
    };
    stats::causes(groups).into_iter().enumerate().map(with_story).collect()
}

/// When its first attempt began, and its last.
fn first_and_last(row: &Row, groups: &[Group]) -> (Timestamp, Timestamp) {
    let (first, last) = (row.members(groups).map(|it| it.first_time), row.members(groups).map(|it| it.latest.time));
    (first.min().unwrap_or_default(), last.max().unwrap_or_default())
}

fn cause_codes(row: &Row, groups: &[Group]) -> Vec<String> {
    let codes = row.members(groups).filter_map(|group| Some(group.key.fault.as_ref()?.code.to_string()));
    codes.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// "10.32.2.2:8080 (pod web-2 on master2)".
fn name(row: &Row) -> String {
    row.pod().map_or(row.subject.name(), |pod| format!("{} ({pod})", row.subject.name()))
}
