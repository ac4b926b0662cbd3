//! The interactive view.
//!
//! The calling thread counts records into a [`Stats`]. A second thread copies the stats a few
//! times a second, and draws and answers keys from that copy, so that a slow terminal loses no
//! record and a flood of records delays no key.

mod exit_summary;
mod interact;
mod keys;
mod scene;
mod signals;
mod terminal;
#[cfg(test)]
mod tests;
mod view;
mod widgets;

use std::{
    io::{self, IsTerminal},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{Receiver, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use model::report::{EvidenceChange, Record, Status, StatusEvent};

use self::{
    signals::Signals,
    terminal::{Screen, State},
};
use crate::{RuleTraceSwitch, stats::Stats};

pub use self::terminal::require as require_terminal;

/// How soon the counting thread notices that the user has left.
const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// The stats is locked for this many records at most.
const BATCH: usize = 256;

/// Shows records until the user quits or a signal comes. A live view also ends with its records.
pub fn show(records: &Receiver<Record>, is_replay: bool, switch: Option<RuleTraceSwitch>) -> Result<()> {
    let mut signals = Signals::catch(is_replay).context("cannot catch signals")?;
    let stats = Arc::new(Mutex::new(Stats::new(is_replay)));
    let (screen, shared) = (Screen::open()?, stats.clone());
    let viewer = thread::Builder::new().name("view".into()).spawn(move || interact::run(&shared, switch.as_ref()))?;
    let has_hung_up = || !io::stdout().is_terminal();
    while !(viewer.is_finished() || has_hung_up() || signals.obey(&screen)?) && terminal::state() != State::Closed {
        screen.resume()?;
        match records.recv_timeout(POLL_INTERVAL) {
            Ok(first) => count([first].into_iter().chain(records.try_iter()).take(BATCH).collect(), &stats),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) if is_replay => {
                lock(&stats).is_complete = true;
                thread::sleep(POLL_INTERVAL);
            }
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    let has_panicked = terminal::state() == State::Closed;
    drop(screen);
    if has_hung_up() {
        return Ok(());
    }
    ensure!(!has_panicked, "kptrace has crashed");
    // A viewer that still runs is not waited for: it may be blocked on the terminal, and draws no more.
    if viewer.is_finished() {
        viewer.join().map_err(|_| anyhow!("the view has crashed"))?.context("cannot use the terminal")?;
    }
    exit_summary::print(&lock(&stats))
}

fn count(batch: Vec<Record>, stats: &Mutex<Stats>) {
    for record in &batch {
        if let Record::Status(Status { event, .. }) = record
            && let StatusEvent::ApiLost { reason }
            | StatusEvent::Evidence(EvidenceChange { reason, .. })
            | StatusEvent::RecordingLost { reason, .. }
            | StatusEvent::NodeLost { reason, .. } = event
        {
            log::warn!("{reason}");
        }
    }
    let mut stats = lock(stats);
    batch.into_iter().for_each(|record| stats.add(record));
}

/// After a panic the view is closing anyway.
fn lock(stats: &Mutex<Stats>) -> MutexGuard<'_, Stats> {
    stats.lock().unwrap_or_else(PoisonError::into_inner)
}
