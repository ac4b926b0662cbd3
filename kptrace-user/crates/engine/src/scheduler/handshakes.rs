//! Keeps the attempts that came as one [`Handshake`], for as long as a precedent tells all that there is to say.
//!
//! With no precedent, or when more is seen of it, such an attempt is expanded into its packet events, and is then as any other.

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;
use model::{
    event::Packet,
    handshake::Handshake,
    incident::Connection,
    input::Input,
    report::{Loss, Note, Record, Report},
    time::Moment,
};

use super::{Engine, QUIET, SETTLE, precedent::Precedent};
use crate::{
    attempt::{AttemptId, Evicted, Reported},
    diagnose::Fingerprint,
};

/// Each takes a few kilobytes. Past this, the oldest are evicted.
const MAX_HELD: usize = 768;

#[derive(Default)]
pub struct Handshakes {
    /// Oldest first. `None` where one has been expanded.
    held: VecDeque<Option<Held>>,
    /// How many have left the front of `held`.
    gone: usize,
    /// How many of `held` have had their turn to be judged.
    judged: usize,
    /// By sequence number, each one's index plus `gone`.
    places: HashMap<u32, usize>,
    /// By their templates' numbers.
    precedents: HashMap<u8, Precedent>,
}

struct Held {
    id: AttemptId,
    handshake: Handshake,
    last_seen: Moment,
    reset: Option<Note>,
    /// Once it has been judged.
    fingerprint: Option<Fingerprint>,
    report: Option<Arc<Report>>,
}

impl Handshakes {
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn are_judged(&self) -> bool {
        self.held.range(self.judged..).all(Option::is_none)
    }

    pub fn next_due(&self) -> Option<Moment> {
        let due = |from, wait| Some(self.held.range(from..).flatten().next()?.last_seen + wait);
        due(self.judged, SETTLE).or_else(|| due(0, QUIET))
    }

    /// For when something has changed that a diagnosis may turn on.
    pub fn forget_precedents(&mut self) {
        self.precedents.clear();
    }

    fn take(&mut self, sequence: u32) -> Option<Held> {
        self.held[self.places.remove(&sequence)? - self.gone].take()
    }
}

impl Engine {
    pub(super) fn add_handshake(&mut self, handshake: Handshake) {
        self.expand_handshake(handshake.sequence);
        if self.is_stopping || self.assembler.knows(handshake.sequence, handshake.tuple()) {
            return handshake.events().for_each(|event| self.feed(Input::Packet(event)));
        }
        let Handshakes { held, gone, places, .. } = &mut self.handshakes;
        places.insert(handshake.sequence, *gone + held.len());
        let (id, last_seen) = (self.assembler.next_id(), handshake.last_seen());
        held.push_back(Some(Held { id, handshake, last_seen, reset: None, fingerprint: None, report: None }));
    }

    /// Returns false if the connection's handshake is not held.
    pub(super) fn add_reset_to_handshake(&mut self, connection: &Connection, note: impl FnOnce() -> Note) -> bool {
        let Handshakes { held, gone, places, .. } = &mut self.handshakes;
        let own = connection.sequence.and_then(|sequence| held[places.get(&sequence)? - *gone].as_mut());
        let Some(Held { reset, report, .. }) = own.filter(|it| it.handshake.tuple() == connection.tuple) else {
            return false;
        };
        let note = reset.insert(note());
        if let Some(report) = report {
            Arc::make_mut(report).notes.push(note.clone());
            self.records.push(Record::Attempt(report.clone()));
        }
        true
    }

    pub(super) fn expand_handshake(&mut self, sequence: u32) {
        if let Some(held) = self.handshakes.take(sequence) {
            self.expand(&held);
        }
    }

    pub(super) fn expand_handshakes(&mut self) {
        let all: Vec<_> = self.handshakes.held.iter().flatten().map(|held| held.handshake.sequence).collect();
        all.into_iter().for_each(|sequence| self.expand_handshake(sequence));
        self.handshakes.forget_precedents();
    }

    /// Returns whether all its events were of the one attempt.
    fn expand(&mut self, held: &Held) -> bool {
        let mut is_alone = true;
        self.assembler.give_next(held.id);
        for event in held.handshake.events() {
            let time = event.time;
            if let Some(id) = self.assembler.add_event(event) {
                is_alone &= id == held.id;
                self.touch(id, time);
            }
        }
        let Some(progress) = self.open.get_mut(&held.id) else { return false };
        (progress.reset, progress.fingerprint) = (held.reset.clone(), held.fingerprint.clone());
        (progress.report, progress.has_news) = (held.report.clone(), held.report.is_some());
        progress.is_withheld = held.fingerprint.is_some() && held.report.is_none();
        is_alone
    }

    pub(super) fn review_handshakes(&mut self) {
        while let Some(next) = self.handshakes.held.get(self.handshakes.judged) {
            if next.as_ref().is_some_and(|held| held.last_seen + SETTLE > self.now) {
                break;
            }
            self.judge_handshake(self.handshakes.judged);
            self.handshakes.judged += 1;
        }
        while self.handshakes.judged > 0 {
            let is_open = |held: &Held| held.last_seen + QUIET > self.now;
            if self.handshakes.held[0].as_ref().is_some_and(is_open) && self.handshakes.judged <= MAX_HELD {
                break;
            }
            let Handshakes { held, gone, judged, .. } = &mut self.handshakes;
            (*gone, *judged) = (*gone + 1, *judged - 1);
            held.pop_front().flatten().into_iter().for_each(|held| self.close_handshake(held));
        }
    }

    fn judge_handshake(&mut self, index: usize) {
        let Handshakes { held, precedents, .. } = &mut self.handshakes;
        let Some(held) = &mut held[index] else { return };
        let (handshake, until) = (&held.handshake, held.last_seen + SETTLE);
        let windows = [&self.losses.lost_events, &self.losses.skipped_runs];
        let is_whole = !windows.iter().any(|windows| windows.any_between(handshake.started(), until));
        let Some(precedent) = precedents.get(&handshake.template.number).filter(|it| is_whole && it.serves(handshake))
        else {
            let sequence = handshake.sequence;
            return self.handshakes.take(sequence).into_iter().for_each(|held| self.judge_in_full(&held, is_whole));
        };
        held.fingerprint = Some(precedent.fingerprint.clone());
        if let Some(mut report) = precedent.report(handshake, held.id, &self.start) {
            report.notes.extend(held.reset.clone());
            self.records.push(Record::Attempt(held.report.insert(report.into()).clone()));
        }
    }

    fn judge_in_full(&mut self, held: &Held, is_whole: bool) {
        let is_alone = self.expand(held);
        self.judge(held.id, false);
        self.schedule(held.id);
        let Some(progress) = self.open.get(&held.id).filter(|it| it.holds_for_next && it.due.is_none()) else { return };
        let fingerprint = progress.fingerprint.clone();
        let fingerprint = fingerprint.filter(|_| is_alone && is_whole && self.assembler.get(held.id).syns == 1);
        let new = |fingerprint| Precedent::new(&held.handshake, progress.report.as_deref(), fingerprint, &self.start);
        self.handshakes.precedents.extend(fingerprint.and_then(new).map(|it| (held.handshake.template.number, it)));
    }

    fn close_handshake(&mut self, Held { id, handshake, last_seen, report, .. }: Held) {
        self.handshakes.places.remove(&handshake.sequence);
        let Some(report) = report else { return };
        let (started, expires) = (handshake.started(), last_seen + QUIET);
        if self.now < expires {
            let answer = handshake.template.events.iter().position(|event| event.packet == Packet::SynAck);
            let (answered_at, result) = (answer.map(|index| handshake.times[index]), Reported::of(&report));
            let evicted = Evicted { id, started, last_syn: started, syns: 1, answered_at, result, expires };
            let closed_early = self.assembler.evicted.insert(handshake.sequence, handshake.tuple(), evicted, self.now);
            self.losses.count(Loss { closed_early, ..Loss::default() });
        }
        self.attempts += 1;
        self.records.push(Record::Closed(report));
    }
}
