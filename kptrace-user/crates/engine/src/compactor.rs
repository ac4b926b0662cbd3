//! Stands between the probes and the engine, and turns each ordinary handshake's packet events into one input.

use std::{
    collections::{VecDeque, hash_map::Entry},
    hash::BuildHasher,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use foldhash::{HashMap, fast::FixedState};
use model::{
    event::{Packet, PacketEvent, Selected},
    handshake::{Handshake, MAX_EVENTS, Template},
    input::{Input, Start},
    time::Moment,
};

/// How long a SYN's events wait for its SYN-ACK's. A slower handshake is passed on event by event.
const WAIT: Duration = Duration::from_millis(5);
const MAX_KINDS: usize = 4096;

#[derive(Default)]
pub struct Compactor {
    /// A rule's hit must follow its packet's events.
    has_rule_trace: bool,
    /// By the SYN's sequence number.
    waiting: HashMap<u32, Vec<PacketEvent>>,
    /// When each of those began, oldest first.
    order: VecDeque<(Moment, u32)>,
    spare: Vec<Vec<PacketEvent>>,
    /// By a hash of the client's address and the server's. One that has been seen only once has none.
    templates: HashMap<u64, Vec<Arc<Template>>>,
    /// The last template's number.
    number: u8,
}

impl Compactor {
    pub fn new(start: &Start) -> Self {
        Self { has_rule_trace: start.setup.rule_trace, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    /// Gives the same observations, each attempt's in their order, and no tick that is ahead of one.
    pub fn add(&mut self, input: Input, give: &mut impl FnMut(Input)) {
        match input {
            Input::Packet(event) => return self.add_event(event, give),
            Input::Tick(now) => {
                self.release_older(now - WAIT, give);
                return give(Input::Tick(self.order.front().map_or(now, |(started, _)| now.min(*started))));
            }
            Input::Incident(ref incident) => {
                incident.connection.sequence.into_iter().for_each(|sequence| self.release(sequence, true, give));
            }
            Input::Evidence(ref change) => {
                self.has_rule_trace = change.rule_trace;
                self.finish(give);
            }
            Input::Stop => self.finish(give),
            _ => {}
        }
        give(input);
    }

    pub fn finish(&mut self, give: &mut impl FnMut(Input)) {
        self.release_older(Moment(u64::MAX), give);
    }

    fn add_event(&mut self, event: PacketEvent, give: &mut impl FnMut(Input)) {
        let is_ordinary = matches!(event.packet, Packet::Syn | Packet::SynAck) && event.drop().is_none();
        let is_first = event.packet == Packet::Syn && event.selected != Selected::No;
        match self.waiting.entry(event.sequence) {
            Entry::Occupied(events) if is_ordinary && events.get().len() < MAX_EVENTS => events.into_mut().push(event),
            Entry::Occupied(_) => {
                self.release(event.sequence, false, give);
                give(Input::Packet(event));
            }
            Entry::Vacant(place) if is_ordinary && is_first && !self.has_rule_trace => {
                self.order.push_back((event.time, event.sequence));
                place.insert(self.spare.pop().unwrap_or_default()).push(event);
            }
            Entry::Vacant(_) => give(Input::Packet(event)),
        }
    }

    fn release_older(&mut self, limit: Moment, give: &mut impl FnMut(Input)) {
        while let Some(&(started, sequence)) = self.order.front() {
            if self.waiting.get(&sequence).is_some_and(|events| events[0].time == started) {
                if started > limit {
                    break;
                }
                self.release(sequence, true, give);
            }
            self.order.pop_front();
        }
    }

    fn release(&mut self, sequence: u32, is_whole: bool, give: &mut impl FnMut(Input)) {
        const MAX_SPARE: usize = 64;
        let Some(mut events) = self.waiting.remove(&sequence) else { return };
        let answer = events.iter().find(|event| is_whole && event.packet == Packet::SynAck);
        let ends = answer.map(|answer| (events[0].tuple.source.ip, events[0].tuple.destination, answer.tuple.source));
        match ends.map(|ends| FixedState::default().hash_one(ends)).filter(|kind| self.has_seen(*kind)) {
            Some(kind) => give(Input::Handshake(Handshake::new(&mut events, |events, headers| {
                self.template(kind, events, headers)
            }))),
            None => events.drain(..).for_each(|event| give(Input::Packet(event))),
        }
        events.clear();
        self.spare.extend((self.spare.len() < MAX_SPARE).then_some(events));
    }

    /// A client that comes only once is not worth a template.
    fn has_seen(&mut self, kind: u64) -> bool {
        if self.templates.contains_key(&kind) {
            return true;
        }
        if self.templates.len() == MAX_KINDS {
            self.templates.retain(|_, templates| !templates.is_empty());
        }
        self.templates.insert(kind, Vec::new());
        false
    }

    fn template(&mut self, kind: u64, events: &[PacketEvent], headers: Vec<Range<u16>>) -> Arc<Template> {
        let mut known = self.templates.get(&kind).into_iter().flatten();
        if let Some(same) = known.find(|template| template.headers == headers && template.events == events) {
            return same.clone();
        }
        self.number = self.number.wrapping_add(1);
        if self.number == 0 {
            self.templates.clear();
        }
        let template = Arc::new(Template { number: self.number, events: events.into(), headers });
        self.templates.entry(kind).or_default().push(template.clone());
        template
    }
}
