//! When events were lost, so that no attempt of those times is judged by what was not seen.

use std::{collections::VecDeque, time::Duration};

use model::{report::Loss, time::Moment};

const MAX_WINDOWS: usize = 1024;
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Losses {
    pub total: Loss,
    unreported: Loss,
    next_report: Moment,
    windows: VecDeque<(Moment, Moment)>,
}

impl Losses {
    pub fn add(&mut self, loss: Loss, from: Moment, to: Moment) {
        self.total += loss;
        self.unreported += loss;
        // The other kinds take nothing from an attempt without its knowing.
        if loss.events == 0 {
            return;
        }
        if self.windows.len() == MAX_WINDOWS
            && let Some((start, _)) = self.windows.pop_front()
        {
            self.windows[0].0 = start;
        }
        match self.windows.back_mut() {
            Some((_, end)) if *end >= from => *end = to,
            _ => self.windows.push_back((from, to)),
        }
    }

    pub fn any_between(&self, from: Moment, to: Moment) -> bool {
        self.windows.iter().rev().take_while(|(_, end)| *end >= from).any(|(start, _)| *start <= to)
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
