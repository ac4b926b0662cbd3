//! The interactive view.
//!
//! The calling thread counts records into a [`Ledger`]. A second thread copies the ledger a few
//! times a second, and draws and answers keys from that copy, so that a slow terminal loses no
//! record and a flood of records delays no key.

mod farewell;
mod interact;
mod keys;
mod ledger;
mod markdown;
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

pub use self::terminal::require as require_terminal;
use self::{
    ledger::Ledger,
    signals::Signals,
    terminal::{Screen, State},
};
use super::RuleTraceSwitch;
use crate::report::{EvidenceChange, Record, Status, StatusEvent};

/// How soon the counting thread notices that the user has left.
const GLANCE: Duration = Duration::from_millis(25);
/// The ledger is locked for this many records at most.
const BATCH: usize = 256;

/// Shows records until the user quits or a signal comes. A live view also ends with its records.
pub fn show(records: &Receiver<Record>, is_replay: bool, switch: Option<RuleTraceSwitch>) -> Result<()> {
    let mut signals = Signals::catch(is_replay).context("cannot catch signals")?;
    let ledger = Arc::new(Mutex::new(Ledger::new(is_replay)));
    let (screen, shared) = (Screen::open()?, ledger.clone());
    let viewer = thread::Builder::new().name("view".into()).spawn(move || interact::run(&shared, switch.as_ref()))?;
    let has_hung_up = || !io::stdout().is_terminal();
    while !(viewer.is_finished() || has_hung_up() || signals.obey(&screen)?) && terminal::state() != State::Closed {
        screen.resume()?;
        match records.recv_timeout(GLANCE) {
            Ok(first) => count([first].into_iter().chain(records.try_iter()).take(BATCH).collect(), &ledger),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) if is_replay => {
                lock(&ledger).is_complete = true;
                thread::sleep(GLANCE);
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
    farewell::print(&lock(&ledger))
}

fn count(batch: Vec<Record>, ledger: &Mutex<Ledger>) {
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
    let mut ledger = lock(ledger);
    batch.into_iter().for_each(|record| ledger.add(record));
}

/// After a panic the view is closing anyway.
fn lock(ledger: &Mutex<Ledger>) -> MutexGuard<'_, Ledger> {
    ledger.lock().unwrap_or_else(PoisonError::into_inner)
}
