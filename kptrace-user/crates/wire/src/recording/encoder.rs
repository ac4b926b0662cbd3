//! Turns inputs into the lines of a recording.

use std::time::Duration;

use model::{
    coverage::Coverage,
    event::{PacketEvent, RuleHit},
    facts::Fact,
    input::{Input, Start},
    net::{Namespace, Protocol},
    report::Loss,
    time::Moment,
};
use serde::Serialize;

use super::{facts, handshakes::Templates, long_facts};
use crate::{
    Frozen,
    line::append_json,
    recording::{
        FORMAT, Header, Line, MAX_LINE, VERSION,
        changes::{HitChanges, PacketChanges},
    },
};

/// After this long with nothing but ticks, every attempt has closed and no tick can cause a record.
const DORMANT: Duration = Duration::from_mins(5);

const MAX_COVERED: usize = 10_000;

#[derive(Default)]
pub struct Encoder {
    /// Whole lines, for the caller to take.
    pub bytes: Vec<u8>,
    node: Namespace,
    event: Option<PacketEvent>,
    hit: Option<RuleHit>,
    templates: Templates,
    long_facts: long_facts::Writer,
    /// The first and the last written of the ticks since any other input.
    ticks: Option<(Moment, Moment)>,
    /// The latest tick that was left out. It still dates whatever comes next.
    skipped: Option<Moment>,
}

impl Encoder {
    pub fn begin(&mut self, start: &Start, coverage: Option<Coverage>) {
        self.node = start.namespace;
        // A reader refuses a first line that is too long.
        let coverage = coverage.filter(|coverage| coverage.addresses.len() + coverage.own.len() <= MAX_COVERED);
        self.write(&Header {
            format: FORMAT.into(),
            version: VERSION,
            start: Frozen::from_model(start),
            coverage: Frozen::from_model(&coverage),
        });
    }

    pub fn add(&mut self, input: &Input) {
        let line = match input {
            Input::Tick(now) => return self.tick(*now),
            Input::Packet(next) => Line::Seen(PacketChanges::between(self.event.replace(next.clone()).as_ref(), next)),
            Input::Handshake(handshake) => {
                let (template, line) = self.templates.write(handshake);
                template.map(|template| self.write(&Line::Template(template)));
                Line::Handshake(line)
            }
            Input::Hit(next) => Line::Hit(HitChanges::between(self.hit.replace(next.clone()).as_ref(), next)),
            Input::Connect(failed) => Line::Connect(Frozen::from_model(failed)),
            Input::Incident(incident) => Line::Incident(Frozen::from_model(incident)),
            Input::Fact(fact) => return self.fact(fact),
            // What the live output had no room for is not missing from a replay.
            Input::Lost { loss, from, to } => match (Loss { records: 0, ..*loss }) {
                loss if loss == Loss::default() => return,
                loss => Line::Lost {
                    loss: Frozen::from_model(&loss),
                    from: Frozen::from_model(from),
                    to: Frozen::from_model(to),
                },
            },
            Input::Skipped { runs, from, to } => {
                Line::Skipped { runs: *runs, from: Frozen::from_model(from), to: Frozen::from_model(to) }
            }
            Input::Evidence(change) => Line::Evidence(Frozen::from_model(change)),
            Input::Pods(pods) => Line::Pods(Frozen::from_model(pods)),
            Input::ApiBack => Line::ApiBack {},
            Input::ApiLost(reason) => Line::ApiLost { reason: reason.clone() },
            Input::Clock(clock) => Line::Clock(Frozen::from_model(clock)),
            Input::Stop => Line::Stop {},
        };
        self.wake();
        self.write(&line);
    }

    pub fn end(&mut self) {
        self.wake();
        self.write(&Line::End {});
    }

    fn tick(&mut self, now: Moment) {
        match self.ticks {
            Some((_, last)) if last == now => {}
            Some((first, last)) if last.since(first) > DORMANT => self.skipped = self.skipped.max(Some(now)),
            ticks => {
                self.ticks = Some((ticks.map_or(now, |(first, _)| first), now));
                self.write(&Line::Tick(Frozen::from_model(&now)));
            }
        }
    }

    fn wake(&mut self) {
        self.ticks = None;
        if let Some(tick) = self.skipped.take() {
            self.write(&Line::Tick(Frozen::from_model(&tick)));
        }
    }

    /// A reader would refuse the whole file for one line that is too long, so such a fact goes unanswered.
    fn fact(&mut self, fact: &Fact) {
        self.wake();
        let before = self.bytes.len();
        let line = if fact.query.protocol == Protocol::Udp { Line::UdpFact } else { Line::Fact };
        if !self.write(&line(facts::Fact::from_model(fact, self.node))) || self.bytes.len() - before >= MAX_LINE {
            self.bytes.truncate(before);
            self.write(&line(facts::Fact::from_model(&Fact { answer: None, ..fact.clone() }, self.node)));
        }
        // Quoting a line can double its length.
        let whole = str::from_utf8(&self.bytes[before..]).ok().filter(|whole| whole.len() < MAX_LINE / 4);
        if let Some(changes) = whole.and_then(|whole| self.long_facts.changes(&fact.query, whole.trim_end())) {
            self.bytes.truncate(before);
            self.write(&Line::FactChanges(changes));
        }
    }

    /// Only a fact can have a shape that JSON cannot hold, such as a path that is not UTF-8.
    fn write(&mut self, line: &impl Serialize) -> bool {
        append_json(line, &mut self.bytes).is_ok()
    }
}
