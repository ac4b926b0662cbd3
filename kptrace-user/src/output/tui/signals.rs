//! The signals that must close the view, since dying of them would leave the terminal raw.

use std::{
    io,
    thread::{self, JoinHandle},
};

use futures::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

/// Returns a thread that ends when such a signal has come.
///
/// A live view leaves SIGINT and SIGTERM to the tracer, which still has the open attempts to report.
pub fn await_ending(is_replay: bool) -> io::Result<JoinHandle<()>> {
    let mut kinds = vec![SignalKind::hangup(), SignalKind::quit()];
    if is_replay {
        kinds.extend([SignalKind::interrupt(), SignalKind::terminate()]);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let mut signals = {
        let _context = runtime.enter();
        kinds.into_iter().map(signal).collect::<io::Result<Vec<_>>>()?
    };
    thread::Builder::new().name("signals".into()).spawn(move || {
        runtime.block_on(select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))));
    })
}
