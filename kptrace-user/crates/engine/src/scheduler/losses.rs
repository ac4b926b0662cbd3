//! What was lost and when, so that no attempt of those times is judged by what was not seen.

use std::{collections::VecDeque, time::Duration};

use model::{report::Loss, time::Moment};

const MAX_WINDOWS: usize = 1024;
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Losses {
    pub total: Loss,
    unreported: Loss,
    next_report: Moment,
    /// When any event of a followed packet may be missing.
    pub lost_events: Windows,
    /// When only a tracepoint's event may be, and most likely of a packet that nobody follows.
    pub skipped_runs: Windows,
}

#[derive(Default)]
pub struct Windows(VecDeque<(Moment, Moment)>);

impl Losses {
    pub fn add(&mut self, loss: Loss, from: Moment, to: Moment) {
        self.count(loss);
        // The other kinds take nothing from an attempt without its knowing.
        if loss.events > 0 {
            self.lost_events.add(from, to);
        }
    }

    pub fn add_skipped_runs(&mut self, runs: u64, from: Moment, to: Moment) {
        self.count(Loss { events: runs, ..Loss::default() });
        self.skipped_runs.add(from, to);
    }

    pub fn count(&mut self, loss: Loss) {
        self.total += loss;
        self.unreported += loss;
    }

    /// When there is next something to report.
    pub fn due(&self) -> Option<Moment> {
        (self.unreported != Loss::default()).then_some(self.next_report)
    }

    pub fn take_unreported(&mut self, now: Moment) -> Loss {
        self.next_report = now + REPORT_INTERVAL;
        std::mem::take(&mut self.unreported)
    }
}

impl Windows {
    fn add(&mut self, from: Moment, to: Moment) {
        if self.0.len() == MAX_WINDOWS
            && let Some((start, _)) = self.0.pop_front()
        {
            self.0[0].0 = start;
        }
        match self.0.back_mut() {
            Some((_, end)) if *end >= from => *end = to,
            _ => self.0.push_back((from, to)),
        }
    }

    pub fn any_between(&self, from: Moment, to: Moment) -> bool {
        self.0.iter().rev().take_while(|(_, end)| *end >= from).any(|(start, _)| *start <= to)
    }
}
