//! The signals that ask kptrace to stop.

use std::{io, ptr, thread, time::Duration};

use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM},
    iterator, low_level,
};
use tokio::sync::watch;

/// Longer than the waits for the open attempts, the NFQUEUEs, the disk and the output's reader together.
const LAST_RESORT: Duration = Duration::from_secs(15);

pub struct Signals(watch::Receiver<bool>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        // `nohup` asks for a watch that outlasts its terminal.
        let hangup = Some(SIGHUP).filter(|signal| !is_ignored(*signal));
        let mut signals = iterator::Signals::new([SIGINT, SIGQUIT, SIGTERM].into_iter().chain(hangup))?;
        let (sender, has_come) = watch::channel(false);
        thread::Builder::new().name("signals".into()).spawn(move || {
            signals.forever().next();
            sender.send_replace(true);
            // A write to a terminal or a pipe that nobody reads can block any other thread for good.
            thread::sleep(LAST_RESORT);
            low_level::exit(1)
        })?;
        Ok(Self(has_come))
    }

    /// Completes once a signal has come, and from then on at once.
    pub async fn received(&mut self) {
        // The sender lives as long as the process.
        let _ = self.0.wait_for(|has_come| *has_come).await;
    }
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: The structure is plain data, and with no new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
