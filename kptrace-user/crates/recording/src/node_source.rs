//! Feeds one node's recording to an engine of its own.

use std::collections::VecDeque;

use anyhow::Result;
use engine::Engine;
use jiff::Timestamp;
use model::{
    coverage::Coverage,
    input::{Input, Start},
    report::{Loss, Record, StatusEvent},
    time::{Clock, Moment},
};
use smol_str::SmolStr;
use wire::recording::{lines::Next, reader::Reader};

use crate::{lookahead::Lookahead, player::Source};

pub struct NodeSource {
    coverage: Option<Coverage>,
    stopped_at: Option<Timestamp>,
    node: SmolStr,
    inputs: Lookahead,
    engine: Engine,
    /// Whether its watch looked up whatever this engine asks for.
    has_every_answer: bool,
    clock: Clock,
    now: Moment,
}

impl NodeSource {
    pub fn new(mut reader: Reader, start: Start) -> Self {
        Self {
            coverage: reader.coverage.take(),
            stopped_at: None,
            node: start.node.clone(),
            inputs: Lookahead::new(reader),
            has_every_answer: start.questions == engine::QUESTIONS,
            clock: start.clock,
            now: start.clock.moment,
            engine: Engine::new(start),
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
        while !self.engine.needs.is_empty() {
            let mut needs = std::mem::take(&mut self.engine.needs);
            needs.retain(|need| !self.has_every_answer && self.inputs.lacks(need, self.now));
            if !needs.is_empty() {
                self.engine.give_up(needs);
            }
        }
    }
}

impl Source for NodeSource {
    fn play_line(&mut self, records: &mut VecDeque<Record>) -> Result<Next<()>> {
        // The engine's first record comes before any input.
        if self.engine.records.is_empty() {
            match self.inputs.read()? {
                Next::Line(input) => self.feed(input),
                Next::End => return Ok(Next::End),
                Next::Cut => return Ok(Next::Cut),
            }
        }
        records.extend(self.engine.records.drain(..));
        Ok(Next::Line(()))
    }

    /// After a cut, half of a packet's path, or of the facts about it, can look like another fault. So whatever
    /// is not yet reported is taken to have lost events. Nobody knows how many, so they are not counted.
    fn finish(&mut self, is_cut: bool, records: &mut VecDeque<Record>) {
        let events = u64::from(is_cut);
        let loss = Loss { events, ..Loss::default() };
        self.engine.feed(Input::Lost { loss, from: Moment::default(), to: Moment(u64::MAX) });
        self.engine.finish();
        self.engine.records.retain_mut(|record| {
            let Record::Status(status) = record else { return true };
            if let StatusEvent::Lost { lost } | StatusEvent::End { lost, .. } = &mut status.event {
                lost.events = lost.events.saturating_sub(events);
            }
            !matches!(status.event, StatusEvent::Lost { lost } if lost == Loss::default())
        });
        records.extend(self.engine.records.drain(..));
    }

    fn time(&self) -> Timestamp {
        self.clock.timestamp(self.now)
    }

    fn node(&self) -> SmolStr {
        self.node.clone()
    }

    fn unknown_lines(&self) -> usize {
        self.inputs.reader.unknown_lines()
    }

    fn take_coverage(&mut self) -> Option<Coverage> {
        self.coverage.take()
    }

    fn stopped_at(&self) -> Option<Timestamp> {
        self.stopped_at
    }
}
