//! Keeps a flood of failures from keeping a node busy with reading its own rules.

use std::{thread, time::Duration};

use model::time::Moment;
use rustix::time::{ClockId, clock_gettime};

/// After a dump, the next waits this many times as long as it kept a processor busy.
const REST: u32 = 4;
/// A small node's dumps are too cheap to delay a report for.
const FREE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Pace {
    rested: Moment,
}

impl Pace {
    pub fn run<T>(&mut self, dump: impl FnOnce() -> T) -> T {
        thread::sleep(self.rested.since(host::now()));
        let (result, cost) = measure(dump);
        self.rested = host::now() + cost.saturating_sub(FREE) * REST;
        result
    }
}

/// Also returns the processor time that `work` and the programs that it ran took. Waiting for a
/// program that hangs costs the node nothing, so it must not delay the next question.
pub fn measure<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let (started, before) = (host::now(), processor_time());
    let result = work();
    // The kernel adds up the programs of all threads.
    (result, processor_time().saturating_sub(before).min(host::now().since(started)))
}

fn processor_time() -> Duration {
    // SAFETY: The structure is plain integers, and the call only fills it.
    let programs = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        [usage.ru_utime, usage.ru_stime]
    };
    let programs = programs.map(|time| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000));
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default() + programs[0] + programs[1]
}
