//! Writes an agent's records, and its other messages in their right place among them.

use std::{
    io::{self, BufWriter, Write},
    sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    time::Duration,
};

use anyhow::Result;
use foldhash::HashSet;
use model::{
    coverage::Coverage,
    net::Tuple,
    report::{Record, Report},
};
use output::ignore_closed_pipe;
use smol_str::SmolStr;
use tokio::sync::watch;
use wire::{
    line::write_json,
    protocol::{Message, Packed, Request},
};

use super::QUEUE;
use crate::commands::watch::Selected;

/// How soon an aside goes out while there are no records.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// As many as can be waiting, so that a flood cannot hold asides back for ever.
const BATCH: usize = 4096;
/// More than the engine keeps open, so it is reached only if closing records were lost.
const MAX_OPEN: usize = 100_000;

pub struct Speaker {
    request: Request,
    selected: watch::Receiver<Selected>,
    /// What the user asked for, which the kernel's selection exceeds.
    asked: Coverage,
    asides: Receiver<Message>,
    open: HashSet<SmolStr>,
}

impl Speaker {
    pub fn new(request: Request, mut selected: watch::Receiver<Selected>) -> (SyncSender<Message>, Self) {
        let (sender, asides) = mpsc::sync_channel(QUEUE);
        let asked = Coverage { from: request.from.clone(), to: request.to.clone(), ..Coverage::default() };
        selected.mark_changed();
        (sender, Self { request, selected, asked, asides, open: HashSet::default() })
    }

    pub fn speak(mut self, records: &Receiver<Record>) -> Result<()> {
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        let mut write_all = || loop {
            let first = match records.recv_timeout(POLL_INTERVAL) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                first => first.ok(),
            };
            // Progress vouches for the records that were queued before it, so those go first.
            let asides: Vec<_> = self.asides.try_iter().collect();
            let records = first.into_iter().chain(records.try_iter().take(BATCH));
            for message in records.filter_map(|record| self.message(record)).chain(asides) {
                write_json(&message, &mut out)?;
            }
            out.flush()?;
        };
        ignore_closed_pipe(write_all())
    }

    fn message(&mut self, record: Record) -> Option<Message> {
        match record {
            Record::Repeats(_) => None,
            Record::Status(status) => Some(Message::Status(status)),
            Record::Closed(report) => self.open.take(&report.id).map(|id| Message::Closed { id, syns: report.syns }),
            Record::Attempt(report) => {
                let is_onward = self.is_onward(&report)?;
                if self.open.len() == MAX_OPEN {
                    self.open.clear();
                }
                self.open.insert(report.id.clone());
                let is_whole = self.request.wants_everything || report.cause.is_some();
                Some(Message::Attempt(Packed::new(&report, is_onward, is_whole).into()))
            }
        }
    }

    /// `None` if the attempt is of no use to the client.
    fn is_onward(&mut self, report: &Report) -> Option<bool> {
        let selected = self.selected.borrow_and_update();
        if selected.has_changed() {
            self.asked.ports.clone_from(&selected.asked.ports);
            self.asked.addresses = selected.asked.addresses.iter().copied().collect();
        }
        let tuple = Tuple { source: report.client, destination: report.destination };
        // The selection may have changed since the SYN: what was translated here was then asked for.
        match (self.asked.selects(tuple), self.asked.has_networks_for(tuple), report.dnat.is_some()) {
            (true, ..) | (_, true, true) => Some(false),
            (_, false, true) => None,
            (_, _, false) => Some(true),
        }
    }
}
