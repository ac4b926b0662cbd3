//! Feeds recordings to engines of their own, and merges what those say by time.

use std::{collections::VecDeque, fs::File, io::Read, path::Path};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use smol_str::SmolStr;

use super::reader::{Next, Reader};
use crate::{
    engine::{Engine, Input},
    report::{Loss, Record, Status, StatusEvent},
    text,
    time::{Clock, Moment},
};

/// The records of several recordings, in the order in which their watches would have written them.
#[derive(Default)]
pub struct Replay(Vec<Player>);

struct Player {
    name: String,
    node: SmolStr,
    run: SmolStr,
    reader: Reader,
    engine: Engine,
    clock: Clock,
    now: Moment,
    ready: VecDeque<Record>,
    has_ended: bool,
    damage: Option<anyhow::Error>,
}

impl Replay {
    /// `-` is standard input.
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        if path == Path::new("-") {
            return self.add("standard input", std::io::stdin());
        }
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        if file.metadata()?.is_dir() {
            bail!("cannot replay {}: it is a directory", path.display());
        }
        self.add(&path.display().to_string(), file)
    }

    pub fn add(&mut self, name: &str, source: impl Read + Send + 'static) -> Result<()> {
        let (reader, start) = Reader::open(source).with_context(|| format!("cannot replay {name}"))?;
        let (node, run, clock) = (start.node.clone(), start.run.clone(), start.clock);
        if let Some(twin) = self.0.iter().find(|other| (&other.node, &other.run) == (&node, &run)) {
            bail!("{} and {name} are the same recording", twin.name);
        }
        let mut engine = Engine::new(start);
        let (name, now, ready) = (name.into(), clock.moment, engine.records.drain(..).collect());
        self.0.push(Player { name, node, run, reader, engine, clock, now, ready, has_ended: false, damage: None });
        Ok(())
    }

    /// Reads no further, so that only the last words on what is open are still to come.
    pub fn stop(&mut self) {
        self.0.iter_mut().filter(|player| !player.has_ended).for_each(Player::end);
    }

    /// Fails if a file was damaged. What came before the damage has been replayed.
    pub fn into_result(self) -> Result<()> {
        self.0.into_iter().find_map(|player| player.damage).map_or(Ok(()), Err)
    }
}

impl Iterator for Replay {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        self.0.iter_mut().for_each(Player::advance);
        let players = self.0.iter_mut().filter(|player| !player.ready.is_empty());
        players.min_by_key(|player| player.time())?.ready.pop_front()
    }
}

impl Player {
    fn time(&self) -> Timestamp {
        self.clock.timestamp(self.now)
    }

    /// Reads until there is a record, or nothing more to read.
    fn advance(&mut self) {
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
            _ => {}
        }
        self.engine.feed(input);
        // Whatever was looked up is in the recording.
        self.engine.needs.clear();
        self.ready.extend(self.engine.records.drain(..));
    }

    fn end(&mut self) {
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
