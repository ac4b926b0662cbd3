//! Plays one recording, of any kind, and says where it is not whole.

use std::collections::VecDeque;

use anyhow::Result;
use jiff::Timestamp;
use model::{
    coverage::Coverage,
    report::{Record, Status, StatusEvent},
    text,
};
use smol_str::SmolStr;
use wire::recording::lines::Next;

/// Turns the lines of one kind of recording into records.
pub trait Source {
    fn play_line(&mut self, records: &mut VecDeque<Record>) -> Result<Next<()>>;

    /// Gives the last words on what is still open.
    fn finish(&mut self, is_cut: bool, records: &mut VecDeque<Record>);

    /// How far it has been played.
    fn time(&self) -> Timestamp;

    /// The node that a warning is given for.
    fn node(&self) -> SmolStr;

    fn unknown_lines(&self) -> usize;

    /// What its watch looked for, if it has every attempt that was seen.
    fn take_coverage(&mut self) -> Option<Coverage> {
        None
    }

    /// When its watch was told to stop.
    fn stopped_at(&self) -> Option<Timestamp> {
        None
    }
}

pub struct Player {
    pub name: String,
    pub source: Box<dyn Source>,
    pub ready: VecDeque<Record>,
    pub damage: Option<anyhow::Error>,
    has_ended: bool,
}

impl Player {
    pub fn new(name: &str, source: impl Source + 'static) -> Self {
        Self { name: name.into(), source: Box::new(source), ready: VecDeque::new(), damage: None, has_ended: false }
    }

    /// Reads until there is a record, or nothing more to read.
    pub fn advance(&mut self) {
        while self.ready.is_empty() && !self.has_ended {
            match self.source.play_line(&mut self.ready) {
                Ok(Next::Line(())) => {}
                Ok(Next::End) => self.finish(false),
                Ok(Next::Cut) => self.finish(true),
                Err(error) => {
                    self.damage = Some(error.context(format!("cannot replay all of {}", self.name)));
                    self.finish(true);
                }
            }
        }
    }

    pub fn next_record(&mut self) -> Option<Record> {
        self.advance();
        self.ready.pop_front()
    }

    /// Reads no further.
    pub fn stop(&mut self) {
        if !self.has_ended {
            self.finish(false);
        }
    }

    fn finish(&mut self, is_cut: bool) {
        self.has_ended = true;
        if is_cut {
            self.warn(format!("{} is cut short, and is replayed up to {:.3}", self.name, self.source.time()));
        }
        if self.source.unknown_lines() > 0 {
            let lines = text::count(self.source.unknown_lines(), "line");
            self.warn(format!(
                "{} has {lines} that this kptrace cannot read in full, so reports may say less",
                self.name
            ));
        }
        self.source.finish(is_cut, &mut self.ready);
    }

    fn warn(&mut self, reason: String) {
        let event = StatusEvent::RecordingLost { reason, observations: None };
        self.ready.push_back(Record::Status(Status { time: self.source.time(), node: self.source.node(), event }));
    }
}
