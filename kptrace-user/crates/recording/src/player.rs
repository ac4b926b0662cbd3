//! Feeds one node's recording to an engine of its own.

use std::collections::VecDeque;

use engine::Engine;
use jiff::Timestamp;
use model::{
    input::{Input, Start},
    report::{Loss, Record, Status, StatusEvent},
    text,
    time::{Clock, Moment},
};
use smol_str::SmolStr;
use wire::recording::reader::{Next, Reader};

pub struct Player {
    pub name: String,
    pub node: SmolStr,
    pub run: SmolStr,
    pub reader: Reader,
    engine: Engine,
    clock: Clock,
    now: Moment,
    pub ready: VecDeque<Record>,
    /// When its watch was told to stop.
    pub stopped_at: Option<Timestamp>,
    pub has_ended: bool,
    pub damage: Option<anyhow::Error>,
}

impl Player {
    pub fn new(name: &str, reader: Reader, start: Start) -> Self {
        let (node, run, clock) = (start.node.clone(), start.run.clone(), start.clock);
        let mut engine = Engine::new(start);
        let (name, now, ready) = (name.into(), clock.moment, engine.records.drain(..).collect());
        Self { name, node, run, reader, engine, clock, now, ready, stopped_at: None, has_ended: false, damage: None }
    }

    /// That of the records that are ready, by the node's own clock.
    pub fn time(&self) -> Timestamp {
        self.clock.timestamp(self.now)
    }

    /// Reads until there is a record, or nothing more to read.
    pub fn advance(&mut self) {
        while self.ready.is_empty() && !self.has_ended {
            match self.reader.next() {
                Ok(Next::Input(input)) => self.feed(input),
                Ok(Next::End) => self.end(),
                Ok(Next::Cut) => self.cut(),
                Err(error) => {
                    self.damage = Some(error.context(format!("cannot replay all of {}", self.name)));
                    self.cut();
                }
            }
        }
    }

    fn feed(&mut self, input: Input) {
        match input {
            Input::Tick(now) => self.now = self.now.max(now),
            Input::Clock(clock) => self.clock = clock,
            Input::Stop => self.stopped_at = Some(self.time()),
            _ => {}
        }
        self.engine.feed(input);
        // Whatever was looked up is in the recording.
        self.engine.needs.clear();
        self.ready.extend(self.engine.records.drain(..));
    }

    pub fn end(&mut self) {
        self.has_ended = true;
        if self.reader.unknown_facts > 0 {
            let facts = text::count(self.reader.unknown_facts, "fact");
            self.warn(format!("{} has {facts} that this kptrace cannot read, so reports may say less", self.name));
        }
        self.engine.finish();
        self.ready.extend(self.engine.records.drain(..));
    }

    /// Half of a packet's story, or of the facts about it, can look like another story, so whatever is not
    /// yet reported is taken to have lost events. Nobody knows how many, so they are left out of the counts.
    fn cut(&mut self) {
        self.warn(format!("{} is cut short, and is replayed up to {:.3}", self.name, self.time()));
        let loss = Loss { events: 1, ..Loss::default() };
        self.engine.feed(Input::Lost { loss, from: Moment::default(), to: Moment(u64::MAX) });
        self.end();
        self.ready.retain_mut(|record| {
            let Record::Status(status) = record else { return true };
            if let StatusEvent::Lost { lost } | StatusEvent::End { lost, .. } = &mut status.event {
                lost.events = lost.events.saturating_sub(1);
            }
            !matches!(status.event, StatusEvent::Lost { lost } if lost == Loss::default())
        });
    }

    fn warn(&mut self, reason: String) {
        let event = StatusEvent::RecordingLost { reason, observations: None };
        self.ready.push_back(Record::Status(Status { time: self.time(), node: self.node.clone(), event }));
    }
}
