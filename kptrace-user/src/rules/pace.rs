//! Keeps a flood of failures from keeping a node busy with printing its rules.

use std::{thread, time::Duration};

use crate::time::Moment;

/// After a dump, the next waits this many times as long as it took.
const REST: u32 = 4;
/// A small node's dumps are too cheap to delay a report for.
const FREE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Pace {
    rested: Moment,
}

impl Pace {
    pub fn run<T>(&mut self, dump: impl FnOnce() -> T) -> T {
        thread::sleep(self.rested.since(Moment::now()));
        let started = Moment::now();
        let (result, now) = (dump(), Moment::now());
        self.rested = now + now.since(started).saturating_sub(FREE) * REST;
        result
    }
}
