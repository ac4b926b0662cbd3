//! Records one node's inputs, and leaves a gap where the disk cannot keep up.

use std::path::Path;

use anyhow::Result;
use model::{
    coverage::Coverage,
    input::{Input, Start},
    report::{Loss, StatusEvent},
    time::Moment,
};
use wire::recording::encoder::Encoder;

use super::spool::{BACKLOG, Spool};

pub struct Recorder {
    spool: Spool,
    encoder: Encoder,
    backlog: usize,
    last_tick: Moment,
    gap: Option<Gap>,
    unrecorded: u64,
}

/// A time in which the disk was too far behind for anything to be recorded.
struct Gap {
    from: Moment,
    to: Moment,
    loss: Loss,
}

impl Recorder {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self::new(Spool::create(path)?, BACKLOG))
    }

    pub(super) fn new(spool: Spool, backlog: usize) -> Self {
        Self { spool, encoder: Encoder::default(), backlog, last_tick: Moment::default(), gap: None, unrecorded: 0 }
    }

    pub fn begin(&mut self, start: &Start, coverage: Option<Coverage>) {
        self.last_tick = start.clock.moment;
        self.encoder.begin(start, coverage);
        self.hand_over();
    }

    /// Never waits. Returns what the user must be told, if the recording has just begun to suffer.
    pub fn record(&mut self, input: &Input) -> Option<StatusEvent> {
        if self.spool.has_failed() {
            self.unrecorded += input.observations();
            return self.spool.new_failure();
        }
        let waiting = self.spool.waiting() + self.encoder.bytes.len();
        let mut news = None;
        if self.gap.is_none() && waiting > self.backlog {
            self.hand_over();
            self.gap = Some(Gap { from: self.last_tick, to: self.last_tick, loss: Loss::default() });
            news = Some(self.spool.gap_warning());
        }
        match (input, &mut self.gap) {
            (Input::Tick(now), Some(gap)) if waiting > self.backlog / 2 => gap.to = gap.to.max(*now),
            (Input::Tick(now), _) => {
                self.end_gap();
                self.last_tick = *now;
                self.encoder.add(input);
                self.hand_over();
            }
            (Input::Packet(event), Some(gap)) => {
                (gap.to, gap.loss.events) = (gap.to.max(event.time), gap.loss.events + 1);
                self.unrecorded += 1;
            }
            (Input::Handshake(handshake), Some(gap)) => {
                (gap.to, gap.loss.events) = (gap.to.max(handshake.last_seen()), gap.loss.events + input.observations());
                self.unrecorded += input.observations();
            }
            (Input::Incident(incident), Some(gap)) => {
                (gap.to, gap.loss.events) = (gap.to.max(incident.time), gap.loss.events + 1);
                self.unrecorded += 1;
            }
            (Input::Connect(_), Some(gap)) => {
                gap.loss.syns += 1;
                self.unrecorded += 1;
            }
            (Input::Hit(_), Some(gap)) => {
                gap.loss.rule_traces = gap.loss.rule_traces.max(1);
                self.unrecorded += 1;
            }
            (Input::Lost { loss, from, to }, Some(gap)) => {
                (gap.from, gap.to) = (gap.from.min(*from), gap.to.max(*to));
                gap.loss += *loss;
            }
            (Input::Fact(_), Some(_)) => {}
            // The other inputs are rare and small, and a replay would be wrong without them.
            _ => self.encoder.add(input),
        }
        news
    }

    /// Waits for the disk. Fails with the last word on a recording that is not whole.
    pub fn finish(mut self) -> Result<(), StatusEvent> {
        self.end_gap();
        self.encoder.end();
        self.hand_over();
        self.spool.finish(self.unrecorded)
    }

    /// A replay is told of the gap as of any loss, so that it blames no attempt for what is missing.
    fn end_gap(&mut self) {
        if let Some(Gap { from, to, loss }) = self.gap.take() {
            self.encoder.add(&Input::Lost { loss, from, to });
        }
    }

    fn hand_over(&mut self) {
        self.spool.write(std::mem::take(&mut self.encoder.bytes));
    }
}
