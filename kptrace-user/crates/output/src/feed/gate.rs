//! The flags that say which attempts are shown.

use std::{sync::Arc, time::Duration};

use jiff::SignedDuration;
use model::report::{NoteCode, Record, Report};

use crate::slow;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Gate {
    /// Show only attempts that have a cause, and DNS errors such as SERVFAIL
    #[arg(long)]
    pub failures: bool,
    /// Show only attempts whose answer took longer, such as 100ms, and where the time went; with --failures, both kinds
    #[arg(long, value_name = "TIME", value_parser = time_with_unit)]
    pub slower_than: Option<Duration>,
    /// Show no attempt as it comes; at the end, show the totals and one story for each cause
    #[arg(long)]
    pub summary: bool,
    /// Stop after this many attempts have been shown
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub count: Option<u64>,
}

impl Gate {
    /// Gives a slow attempt its note.
    pub(super) fn mark(&self, record: &mut Record) {
        let (Some(limit), Record::Attempt(report) | Record::Closed(report)) = (self.slower_than, record) else {
            return;
        };
        let note = slow::note(report, limit);
        // A recording may have one for another limit.
        if note.is_some() || report.has_note(NoteCode::Slow) {
            let notes = &mut Arc::make_mut(report).notes;
            notes.retain(|note| note.code != NoteCode::Slow);
            notes.extend(note);
        }
    }

    /// The report must have been marked.
    pub(super) fn shows(&self, report: &Report) -> bool {
        let is_slow = self.slower_than.is_some() && report.has_note(NoteCode::Slow);
        if self.failures { report.is_failure() || is_slow } else { is_slow || self.slower_than.is_none() }
    }
}

/// A bare number could as well mean seconds as milliseconds.
fn time_with_unit(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse::<SignedDuration>().ok().and_then(|time| time.try_into().ok());
    time.ok_or("expected a time with its unit, such as 500us, 100ms or 1s")
}
