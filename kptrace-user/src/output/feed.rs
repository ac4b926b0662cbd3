//! Carries records to an output on its own thread, so that a slow reader never holds up tracing.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        mpsc::{self, Receiver, SyncSender, TrySendError},
    },
    thread,
};

use anyhow::{Result, anyhow};
use smol_str::SmolStr;
use tokio::sync::{Notify, oneshot};

use crate::report::Record;

const QUEUE: usize = 4096;

/// Which attempts are shown, and how many.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Gate {
    /// Show only attempts that have a cause
    #[arg(long)]
    pub failures: bool,
    /// Stop after this many attempts have been shown
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub count: Option<u64>,
}

pub struct Feed {
    gate: Gate,
    /// The attempts that have been shown and are still open: their later records must be too.
    admitted: HashSet<SmolStr>,
    shown: u64,
    sender: SyncSender<Record>,
    last: Vec<Record>,
    has_ended: Arc<Notify>,
    outcome: oneshot::Receiver<Result<()>>,
}

impl Feed {
    pub fn start(gate: Gate, show: impl FnOnce(&Receiver<Record>) -> Result<()> + Send + 'static) -> Result<Self> {
        let (sender, records) = mpsc::sync_channel(QUEUE);
        let (report, outcome) = oneshot::channel();
        let has_ended = Arc::new(Notify::new());
        let notify = has_ended.clone();
        thread::Builder::new().name("output".into()).spawn(move || {
            let _ = report.send(show(&records));
            notify.notify_one();
        })?;
        Ok(Self { gate, admitted: HashSet::new(), shown: 0, sender, last: Vec::new(), has_ended, outcome })
    }

    /// Returns how many records there was no room for.
    pub fn offer(&mut self, records: impl Iterator<Item = Record>) -> u64 {
        let mut lost = 0;
        for record in records {
            if self.admits(&record) && matches!(self.sender.try_send(record), Err(TrySendError::Full(_))) {
                lost += 1;
            }
        }
        lost
    }

    /// Whether as many attempts have been shown as were asked for.
    pub fn is_full(&self) -> bool {
        self.gate.count.is_some_and(|count| self.shown >= count)
    }

    /// Completes when the output has ended by itself.
    pub async fn ended(&self) {
        self.has_ended.notified().await;
    }

    /// Keeps the last records for [`Self::close`], which can wait for room.
    pub fn finish_with(&mut self, mut records: Vec<Record>) {
        records.retain(|record| self.admits(record));
        self.last.extend(records);
    }

    /// Waits until all has been shown.
    pub async fn close(self) -> Result<()> {
        let Self { sender, last, outcome, .. } = self;
        thread::spawn(move || last.into_iter().try_for_each(|record| sender.send(record)).is_ok());
        outcome.await.map_err(|_| anyhow!("the output has crashed"))?
    }

    fn admits(&mut self, record: &Record) -> bool {
        match record {
            Record::Status(_) => true,
            Record::Closed(report) => self.admitted.remove(&report.id),
            Record::Attempt(report) if self.admitted.contains(&report.id) => true,
            Record::Attempt(report) if self.is_full() || self.gate.failures && report.cause.is_none() => false,
            Record::Attempt(report) => {
                self.shown += 1;
                self.admitted.insert(report.id.clone())
            }
        }
    }
}
