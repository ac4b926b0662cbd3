//! The signals that ask kptrace to stop.

use std::io;

use futures::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals(Vec<Signal>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        [SignalKind::interrupt(), SignalKind::terminate()].into_iter().map(signal).collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) {
        select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
