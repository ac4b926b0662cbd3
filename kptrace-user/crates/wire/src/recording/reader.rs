//! Reads a node's recording back into inputs.

use anyhow::{Result, bail};
use model::{
    coverage::Coverage,
    input::{Input, Start},
    net::{Namespace, Protocol},
    report::Loss,
    time::Moment,
};
use serde::Deserialize;
use serde_json::Value;

use super::{
    FORMAT, Header, Line, MAX_LINE, VERSION,
    changes::{HitChanges, PacketChanges},
    facts::Fact,
    handshakes::Templates,
    lines::{Lines, Next},
    long_facts,
};
use crate::{
    Frozen,
    line::{Keyed, is_unknown_value, parse_keyed},
};

pub struct Reader {
    lines: Lines,
    pub coverage: Option<Coverage>,
    sums: Sums,
}

/// What the lines so far add up to.
struct Sums {
    node: Namespace,
    packet: PacketChanges,
    hit: HitChanges,
    templates: Templates,
    long_facts: long_facts::Reader,
    /// How many lines held something that this release does not know.
    unknown: usize,
}

/// A line that has been read as far as this release can.
enum Read {
    Input(Input),
    /// It lacks this field, and no earlier line has it.
    Incomplete(&'static str),
    Skipped,
    End,
}

impl Reader {
    pub fn open(lines: Lines) -> Result<(Self, Start)> {
        let Header { start, coverage, .. } = lines.header(FORMAT, VERSION)?;
        let sums = Sums {
            node: start.namespace.into_model(),
            packet: PacketChanges::none(),
            hit: HitChanges::none(),
            templates: Templates::default(),
            long_facts: long_facts::Reader::default(),
            unknown: 0,
        };
        Ok((Self { lines, coverage: coverage.into_model(), sums }, start.into_model()))
    }

    /// How many lines so far held something that this release does not know.
    pub fn unknown_lines(&self) -> usize {
        self.sums.unknown
    }

    pub fn read(&mut self) -> Result<Next<Input>> {
        loop {
            match self.lines.next(MAX_LINE, |line| self.sums.read(line))? {
                None => return Ok(Next::Cut),
                Some(Read::Input(input)) => return Ok(Next::Line(input)),
                Some(Read::Incomplete(field)) => bail!("line {} is damaged: it has no `{field}`", self.lines.number),
                Some(Read::Skipped) => {}
                Some(Read::End) => return self.lines.expect_end().map(|()| Next::End),
            }
        }
    }
}

impl Sums {
    fn read(&mut self, line: &[u8]) -> serde_json::Result<Read> {
        match parse_keyed(line)? {
            Keyed::Known(Line::FactChanges(changes)) => match self.long_facts.line(changes) {
                Some(line) => self.read_whole(parse_keyed(line.as_bytes())?),
                None => Ok(Read::Incomplete("fact")),
            },
            line => self.read_whole(line),
        }
    }

    fn read_whole(&mut self, line: Keyed<Line>) -> serde_json::Result<Read> {
        let (kind, body, error) = match line {
            Keyed::Known(line) => return Ok(self.known(line)),
            Keyed::UnknownKind => {
                self.unknown += 1;
                return Ok(Read::Skipped);
            }
            Keyed::Unreadable { kind, body, error } => (kind, body, error),
        };
        self.unknown += 1;
        match kind.as_str() {
            "fact" if body["read_at"].is_u64() => Ok(without_answer(body, self.node, Protocol::Tcp)),
            "udp-fact" if body["read_at"].is_u64() => Ok(without_answer(body, self.node, Protocol::Udp)),
            _ if !is_unknown_value(&error) => Err(error),
            "seen" => self.packet.add_known(body).map(|()| self.packet()),
            "hit" => self.hit.add_known(body).map(|()| self.hit()),
            "template" => {
                self.templates.forget();
                Ok(Read::Skipped)
            }
            _ => Ok(Read::Skipped),
        }
    }

    fn known(&mut self, line: Line) -> Read {
        Read::Input(match line {
            Line::Seen(changes) => {
                self.packet.add(changes);
                return self.packet();
            }
            Line::Template(template) => {
                return self.templates.add(template).map_or_else(Read::Incomplete, |()| Read::Skipped);
            }
            Line::Handshake(line) => {
                let (loss, time) = (Loss { syns: 1, ..Loss::default() }, Moment(line.at));
                let lost = Input::Lost { loss, from: time, to: time };
                return self.or_lost(self.templates.read(line).map(Input::Handshake), lost);
            }
            Line::FactChanges(_) => return Read::Incomplete("fact"),
            Line::Hit(changes) => {
                self.hit.add(changes);
                return self.hit();
            }
            Line::Connect(failed) => Input::Connect(failed.into_model()),
            Line::Incident(incident) => Input::Incident(incident.into_model()),
            Line::Fact(fact) => Input::Fact(fact.into_model(self.node, Protocol::Tcp)),
            Line::UdpFact(fact) => Input::Fact(fact.into_model(self.node, Protocol::Udp)),
            Line::Skipped { runs, from, to } => Input::Skipped { runs, from: from.into_model(), to: to.into_model() },
            Line::Lost { loss, from, to } => {
                Input::Lost { loss: loss.into_model(), from: from.into_model(), to: to.into_model() }
            }
            Line::Evidence(change) => Input::Evidence(change.into_model()),
            Line::Pods(pods) => Input::Pods(pods.into_model()),
            Line::ApiBack {} => Input::ApiBack,
            Line::ApiLost { reason } => Input::ApiLost(reason),
            Line::Clock(clock) => Input::Clock(clock.into_model()),
            Line::Tick(now) => Input::Tick(now.into_model()),
            Line::Stop {} => Input::Stop,
            Line::End {} => return Read::End,
        })
    }

    /// An event that is not understood counts as lost, so that no attempt is judged by half of its path.
    fn packet(&self) -> Read {
        let (loss, time) = (Loss { events: 1, ..Loss::default() }, self.packet.time());
        self.or_lost(self.packet.whole().map(Input::Packet), Input::Lost { loss, from: time, to: time })
    }

    fn hit(&self) -> Read {
        let (loss, time) = (Loss { rule_traces: 1, ..Loss::default() }, self.hit.time());
        self.or_lost(self.hit.whole().map(Input::Hit), Input::Lost { loss, from: time, to: time })
    }

    fn or_lost(&self, whole: Result<Input, &'static str>, lost: Input) -> Read {
        match whole {
            Ok(input) => Read::Input(input),
            Err(_) if self.unknown > 0 => Read::Input(lost),
            Err(field) => Read::Incomplete(field),
        }
    }
}

/// A fact whose answer is not understood is unreadable. One whose question is not will never be asked for.
fn without_answer(mut fact: Value, node: Namespace, protocol: Protocol) -> Read {
    fact["answer"] = Value::Null;
    Fact::deserialize(fact).map_or(Read::Skipped, |fact| Read::Input(Input::Fact(fact.into_model(node, protocol))))
}
