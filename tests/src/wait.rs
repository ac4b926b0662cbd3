//! Waiting for a condition instead of for a length of time.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};

/// Ends a wait that will never succeed. It is far too long to say anything about speed.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Polls until `probe` gives a value. An error from the probe ends the wait at once.
pub fn until<T>(what: &str, probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    within(PATIENCE, what, probe)
}

pub fn within<T>(limit: Duration, what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = probe()? {
            return Ok(value);
        }
        let waited = start.elapsed();
        if waited > limit {
            bail!("gave up after {limit:?} of waiting for {what}");
        }
        // Some probes start a process, so a long wait must not keep the processors busy.
        thread::sleep((waited / 4).clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}
