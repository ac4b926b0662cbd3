//! Records what a cluster's agents say, and leaves a gap where the disk cannot keep up.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use jiff::Timestamp;
use model::{
    report::{Loss, Status, StatusEvent},
    time::Moment,
};
use smol_str::SmolStr;
use wire::{protocol::Message, recording::cluster};

use crate::spool::{BACKLOG, Spool};

pub struct ClusterRecorder {
    spool: Spool,
    bytes: Vec<u8>,
    /// How many of each node's messages the disk has lately had no room for.
    gap: BTreeMap<usize, u64>,
    unrecorded: u64,
}

impl ClusterRecorder {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self { spool: Spool::create(path)?, bytes: Vec::new(), gap: BTreeMap::new(), unrecorded: 0 })
    }

    pub fn begin(&mut self, nodes: Vec<SmolStr>) {
        cluster::write_header(host::clock(), nodes, &mut self.bytes);
    }

    /// Its place among the nodes is the next.
    pub fn add_node(&mut self, at: Moment, node: &str) {
        cluster::write_joined(at, node, &mut self.bytes);
    }

    /// `text` is the JSON from which `message` was read.
    pub fn add(&mut self, node: usize, at: Moment, message: &Message, text: &[u8]) {
        let is_attempt = matches!(message, Message::Attempt(_));
        let is_full = !self.gap.is_empty() || self.spool.waiting() + self.bytes.len() > BACKLOG;
        // Progress is left out too, so that a replay takes no node's silence in the gap for evidence.
        if self.spool.has_failed() || is_full && (is_attempt || matches!(message, Message::Progress { .. })) {
            self.unrecorded += u64::from(is_attempt);
            *self.gap.entry(node).or_default() += u64::from(is_attempt);
        } else if !is_full || self.spool.waiting() + self.bytes.len() < 2 * BACKLOG {
            cluster::write_message(at, node, text, &mut self.bytes);
        }
    }

    /// Gives the disk what has gathered. Returns what the user must be told, if anything.
    pub fn tick(&mut self, at: Moment, is_worth_recording: bool) -> Option<StatusEvent> {
        if self.spool.has_failed() {
            self.bytes.clear();
            return self.spool.new_failure();
        }
        let is_room = self.spool.waiting() <= BACKLOG / 2;
        let news = (is_room && !self.gap.is_empty()).then(|| self.spool.gap_warning());
        if is_room {
            self.end_gap(at);
        }
        if is_worth_recording && self.gap.is_empty() {
            cluster::write_tick(at, &mut self.bytes);
        }
        self.spool.write(std::mem::take(&mut self.bytes));
        news
    }

    /// Waits for the disk. Fails with the last word on a recording that is not whole.
    pub fn finish(mut self, at: Moment) -> Result<(), StatusEvent> {
        self.end_gap(at);
        cluster::write_end(at, &mut self.bytes);
        self.spool.write(self.bytes);
        self.spool.finish(self.unrecorded)
    }

    fn end_gap(&mut self, at: Moment) {
        for (node, records) in std::mem::take(&mut self.gap).into_iter().filter(|(_, records)| *records > 0) {
            let event = StatusEvent::Lost { lost: Loss { records, ..Loss::default() } };
            let message = Message::Status(Status { time: Timestamp::now(), node: SmolStr::default(), event });
            cluster::write_message(at, node, &message.to_line(), &mut self.bytes);
        }
    }
}
