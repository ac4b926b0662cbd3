//! A cluster's recording: what each agent said and when, from which the merge can be made again.

use std::{collections::BTreeMap, io::Write, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use engine::merge::{Merge, Timing};
use jiff::Timestamp;
use model::{
    report::{Loss, Record, Status, StatusEvent},
    time::{Clock, Moment},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use smol_str::SmolStr;
use wire::{
    line::append_json,
    protocol::{MAX_MESSAGE, Message},
    recording::lines::{Lines, without_position},
};

use super::spool::{BACKLOG, Spool};

const FORMAT: &str = "kptrace-cluster-recording";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
    clock: Clock,
    nodes: Vec<SmolStr>,
}

/// With no message, a tick or the end.
#[derive(Deserialize)]
struct Line {
    at: Moment,
    #[serde(default)]
    node: usize,
    said: Option<Message>,
    #[serde(default)]
    end: bool,
}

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
        let header = Header { format: FORMAT.into(), version: VERSION, clock: host::clock(), nodes };
        // Names and numbers always have a JSON form.
        let _ = append_json(&header, &mut self.bytes);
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
            self.write(node, at, text);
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
            let _ = writeln!(self.bytes, r#"{{"at":{}}}"#, at.0);
        }
        self.spool.write(std::mem::take(&mut self.bytes));
        news
    }

    /// Waits for the disk. Fails with the last word on a recording that is not whole.
    pub fn finish(mut self, at: Moment) -> Result<(), StatusEvent> {
        self.end_gap(at);
        let _ = writeln!(self.bytes, r#"{{"at":{},"end":true}}"#, at.0);
        self.spool.write(self.bytes);
        self.spool.finish(self.unrecorded)
    }

    fn end_gap(&mut self, at: Moment) {
        for (node, records) in std::mem::take(&mut self.gap).into_iter().filter(|(_, records)| *records > 0) {
            let event = StatusEvent::Lost { lost: Loss { records, ..Loss::default() } };
            let message = Message::Status(Status { time: Timestamp::now(), node: SmolStr::default(), event });
            self.write(node, at, &message.to_line());
        }
    }

    fn write(&mut self, node: usize, at: Moment, text: &[u8]) {
        let _ = write!(self.bytes, r#"{{"at":{},"node":{node},"said":"#, at.0);
        self.bytes.extend([text.trim_ascii(), b"}\n"].into_iter().flatten());
    }
}

pub fn is_header(line: &[u8]) -> bool {
    serde_json::from_slice::<Value>(line).is_ok_and(|first| first["format"] == FORMAT)
}

pub struct Player {
    pub name: String,
    lines: Lines,
    header: Header,
    merge: Merge,
    now: Moment,
    has_ended: bool,
    pub damage: Option<anyhow::Error>,
}

impl Player {
    /// `lines` is at the first line.
    pub fn open(name: &str, lines: Lines) -> Result<Self> {
        let first: Value = serde_json::from_slice(&lines.line)?;
        let version = &first["version"];
        ensure!(
            *version == VERSION,
            "its format is version {version}, and this kptrace reads {VERSION}; use a newer kptrace"
        );
        let header = Header::deserialize(first).context("its first line is damaged")?;
        let merge = Merge::new(header.nodes.iter().map(|node| (node.clone(), Timing::Measured)));
        Ok(Self { name: name.into(), lines, now: header.clock.moment, header, merge, has_ended: false, damage: None })
    }

    /// Empty only at the end.
    pub fn next_records(&mut self) -> Vec<Record> {
        while self.merge.records.is_empty() && !self.has_ended {
            match self.play_line() {
                Ok(true) => {}
                Ok(false) => self.cut(),
                Err(error) => {
                    self.damage = Some(error.context(format!("cannot replay all of {}", self.name)));
                    self.cut();
                }
            }
        }
        std::mem::take(&mut self.merge.records)
    }

    pub fn stop(&mut self) {
        if !std::mem::replace(&mut self.has_ended, true) {
            self.merge.finish();
        }
    }

    /// Returns whether there was a whole one.
    fn play_line(&mut self) -> Result<bool> {
        let limit = MAX_MESSAGE + (1 << 20);
        if !self.lines.advance(limit)? {
            return Ok(false);
        }
        let number = self.lines.number;
        let Line { at, node, said, end } = match serde_json::from_slice(&self.lines.line) {
            Ok(line) => line,
            Err(_) if !self.lines.advance(limit)? => return Ok(false),
            Err(error) => return Err(anyhow!("line {number} is damaged: {}", without_position(&error))),
        };
        self.now = at;
        let name = self.header.nodes.get(node).with_context(|| format!("line {number} is of an unknown node"))?;
        match said {
            Some(message) => message.tell(name, at).into_iter().for_each(|said| self.merge.hear(node, at, said)),
            None => self.merge.tick(at),
        }
        if end {
            self.stop();
        }
        Ok(true)
    }

    fn cut(&mut self) {
        let time = self.header.clock.timestamp(self.now);
        let reason = format!("{} is cut short, and is replayed up to {time:.3}", self.name);
        let (node, event) =
            (self.header.nodes.first().cloned(), StatusEvent::RecordingLost { reason, observations: None });
        self.merge.records.push(Record::Status(Status { time, node: node.unwrap_or_default(), event }));
        self.stop();
    }
}
