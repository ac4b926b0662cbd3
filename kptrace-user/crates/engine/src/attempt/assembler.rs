//! Decides which attempt an observation belongs to.
//!
//! A sequence number alone is not enough, since a scanner may use one for every SYN. An attempt is
//! known by that number together with each tuple that its SYN has had.

use std::time::Duration;

use foldhash::HashMap;
use model::{
    event::{FailedConnect, OuterHeader, Packet, PacketEvent, Place, RuleHit, Selected, TracedPacket},
    incident::Connection,
    net::{Hook, Namespace, Protocol, Tuple},
    report::Outcome,
    time::Moment,
};

use super::{
    Attempt, TransmissionEvents,
    evicted::{Evicted, EvictedAttempts, Reported},
    exchanges::{Departure, Exchanges},
};

const MAX_TRANSMISSIONS: usize = 3;
const MAX_EVENTS: usize = 160;
const EVENTS_AT_A_TIME: usize = 8;
const MAX_HITS: usize = 256;
const MAX_KEYS: usize = 32;
const RECENT_BUFFERS: usize = 1021;
/// Longer than a packet takes through a node, and shorter than any TCP waits to send again.
const TRANSIT_TIME: Duration = Duration::from_millis(50);

/// Counted from 1, in the order of their first SYNs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AttemptId(pub u64);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Syn(u32, Tuple),
    Outer(OuterHeader),
}

pub struct Assembler {
    node: Namespace,
    opened: u64,
    /// The id that has been set aside for the next attempt.
    reserved: Option<AttemptId>,
    attempts: HashMap<AttemptId, (Attempt, Vec<Key>)>,
    index: HashMap<Key, AttemptId>,
    /// The attempt that each buffer last belonged to, for a NAT that conntrack does not show.
    recent: Vec<Option<AttemptId>>,
    observations: usize,
    pub evicted: EvictedAttempts,
    exchanges: Exchanges,
}

impl Assembler {
    pub fn new(node: Namespace) -> Self {
        let (attempts, index, evicted, exchanges) = Default::default();
        Self {
            node,
            opened: 0,
            reserved: None,
            attempts,
            index,
            recent: vec![None; RECENT_BUFFERS],
            observations: 0,
            evicted,
            exchanges,
        }
    }

    pub fn get(&self, id: AttemptId) -> &Attempt {
        &self.attempts[&id].0
    }

    pub fn next_id(&mut self) -> AttemptId {
        self.opened += 1;
        AttemptId(self.opened)
    }

    /// Has the next TCP attempt get an id that was taken earlier.
    pub fn give_next(&mut self, id: AttemptId) {
        self.reserved = Some(id);
    }

    /// Whether such a SYN would continue an attempt.
    pub fn knows(&self, sequence: u32, tuple: Tuple) -> bool {
        self.index.contains_key(&Key::Syn(sequence, tuple)) || self.evicted.has(sequence, tuple)
    }

    /// How many packet events and hits are held, which is what takes the memory.
    pub fn observations(&self) -> usize {
        self.observations
    }

    pub fn remove(&mut self, id: AttemptId) {
        self.release_keys(id);
        if let Some((attempt, _)) = self.attempts.remove(&id) {
            self.observations -= attempt.transmissions.iter().map(size).sum::<usize>();
            if attempt.protocol == Protocol::Udp {
                self.exchanges.close(attempt.tuple, id);
            }
        }
    }

    /// Lets a SYN that comes again before `expires` continue the attempt, which is about to be removed.
    /// Returns how many others had to be forgotten for that.
    pub fn remember(&mut self, id: AttemptId, result: Reported, now: Moment, expires: Moment) -> u64 {
        // With no keys, it is a scanner's that has been reset.
        let Some((attempt, _)) = self.attempts.get(&id).filter(|(_, keys)| !keys.is_empty()) else { return 0 };
        let events = attempt.transmissions.iter().flat_map(|transmission| &transmission.events);
        let mut answers = events.filter(|event| event.packet == Packet::SynAck && result.outcome == Outcome::Answered);
        let evicted = Evicted {
            id,
            started: attempt.started(),
            last_syn: attempt.latest().started,
            syns: attempt.syns,
            answered_at: attempt.answered_before_eviction().or_else(|| Some(answers.next()?.time)),
            result,
            expires,
        };
        self.evicted.insert(attempt.sequence, attempt.tuple, evicted, now)
    }

    /// Leaves each open attempt as it would have been seen without netfilter's programs.
    pub fn forget_hooks(&mut self) {
        for transmission in self.attempts.values_mut().flat_map(|(attempt, _)| &mut attempt.transmissions) {
            self.observations -= transmission.events.extract_if(.., |seen| seen.place.is_in_hook()).count();
        }
    }

    /// Returns the attempt that gained by it.
    pub fn add_event(&mut self, mut event: PacketEvent) -> Option<AttemptId> {
        if event.udp.is_some() {
            return self.add_datagram(event);
        }
        let slot = (event.buffer % RECENT_BUFFERS as u64) as usize;
        let previous = self.recent[slot].take().and_then(|id| Some((id, self.continued_in(id, &event)?)));
        event.namespace = event.namespace.or(previous.and_then(|(_, namespace)| namespace));
        let is_on_node = event.namespace == Some(self.node);
        if !is_on_node && event.tunnel.is_some() {
            return None;
        }
        let (sequence, tuple) = (event.sequence, event.request_tuple());
        // Another namespace's conntrack describes that namespace's NAT.
        let origin = event.origin.filter(|_| is_on_node || event.selected != Selected::No);
        let known = |tuple: Tuple| self.index.get(&Key::Syn(sequence, tuple)).copied();
        let id = match known(origin.unwrap_or(tuple)).or(previous.map(|(id, _)| id)) {
            Some(id) => id,
            None if event.selected != Selected::No => self.open(&event, origin.unwrap_or(tuple)),
            None => {
                if event.packet == Packet::ClientReset && is_on_node {
                    self.evicted.take(sequence, tuple, event.time);
                }
                return None;
            }
        };
        if event.packet == Packet::ClientReset {
            let attempt = &mut self.attempts.get_mut(&id)?.0;
            if is_on_node && tuple == attempt.tuple {
                attempt.reset_at.get_or_insert(event.time);
                // A scanner has had its answer, so the same SYN again would be a new probe.
                if !attempt.is_from_a_tcp() {
                    self.release_keys(id);
                }
            }
            return None;
        }
        self.recent[slot] = Some(id);
        if is_on_node {
            self.learn(id, Key::Syn(sequence, tuple));
            if let Some(tunnel) = event.tunnel {
                self.learn(id, Key::Outer(tunnel.outer));
            }
        }
        self.append(id, event, is_on_node)
    }

    fn add_datagram(&mut self, mut event: PacketEvent) -> Option<AttemptId> {
        let id = match self.exchanges.of(&event, |id| Some(&self.attempts.get(&id)?.0)) {
            Some(id) => id,
            None => self.open_exchange(&event)?,
        };
        let attempt = &self.attempts.get(&id)?.0;
        let earlier = attempt.latest().events.iter().rfind(|earlier| earlier.packet.is_same_kind(event.packet));
        (event.sequence, event.namespace) = (attempt.sequence, event.namespace.or(earlier.and_then(|it| it.namespace)));
        let is_on_node = event.namespace == Some(self.node);
        if is_on_node {
            self.exchanges.note_departure(attempt.tuple, &event);
        }
        self.append(id, event, is_on_node)
    }

    fn open_exchange(&mut self, first: &PacketEvent) -> Option<AttemptId> {
        let id = AttemptId(self.opened + 1);
        let tuple = self.exchanges.open(first, id)?;
        let events = TransmissionEvents { started: first.time, ..TransmissionEvents::default() };
        self.attempts.insert(id, (Attempt::new(Protocol::Udp, first.sequence, tuple, events), Vec::new()));
        self.opened += 1;
        Some(id)
    }

    /// Another client's datagram that left with the tuple at which this attempt's was dropped.
    pub fn rival_of(&self, attempt: &Attempt) -> Option<Departure> {
        let dropped = attempt.requests().next_back().filter(|last| last.udp.is_some() && last.drop().is_some())?;
        self.exchanges.departure(dropped.tuple).filter(|rival| rival.client != attempt.tuple.source)
    }

    pub fn add_failed_connect(&mut self, failed: FailedConnect) -> AttemptId {
        let (tuple, started) = (failed.tuple, failed.time);
        let only = TransmissionEvents { started, failed_connect: Some(failed.into()), ..TransmissionEvents::default() };
        (self.opened, self.observations) = (self.opened + 1, self.observations + size(&only));
        self.attempts.insert(
            AttemptId(self.opened),
            (Attempt { syns: 0, ..Attempt::new(Protocol::Tcp, 0, tuple, only) }, Vec::new()),
        );
        AttemptId(self.opened)
    }

    /// The open attempt of a connection.
    pub fn of(&self, connection: &Connection) -> Option<AttemptId> {
        self.index.get(&Key::Syn(connection.sequence?, connection.tuple)).copied()
    }

    pub fn owner_of(&self, hit: &RuleHit) -> Option<AttemptId> {
        let key = match hit.packet {
            TracedPacket::Syn { sequence, tuple } | TracedPacket::Reply { sequence, tuple } => {
                Key::Syn(sequence, tuple)
            }
            TracedPacket::Outer(outer) => Key::Outer(outer),
        };
        self.index.get(&key).copied()
    }

    /// A hit must be added after the packet events of its packet.
    pub fn add_hit(&mut self, hit: RuleHit) -> Option<AttemptId> {
        let id = self.owner_of(&hit)?;
        let transmissions = &mut self.attempts.get_mut(&id)?.0.transmissions;
        let hits = &mut transmissions.iter_mut().rfind(|transmission| transmission.started <= hit.time)?.hits;
        if hits.len() == MAX_HITS {
            return None;
        }
        hits.push(hit);
        self.observations += 1;
        Some(id)
    }

    /// If the packet event is the next step of the attempt's last packet, the namespace of that packet.
    fn continued_in(&self, id: AttemptId, next: &PacketEvent) -> Option<Option<Namespace>> {
        let last = self.attempts.get(&id)?.0.latest().events.iter().rfind(|last| last.buffer == next.buffer)?;
        let is_continued = (last.sequence, last.packet) == (next.sequence, next.packet)
            && !matches!(last.place, Place::Sent | Place::Dropped(_))
            // IPVS takes a packet in INPUT, and sends it on through OUTPUT.
            && (!is_first_step(next) || last.place == Place::Entered(Hook::Input) && next.place != Place::Received)
            && (next.namespace.is_none() || next.namespace == last.namespace)
            && next.time.since(last.time) < TRANSIT_TIME;
        is_continued.then_some(last.namespace)
    }

    fn open(&mut self, first: &PacketEvent, tuple: Tuple) -> AttemptId {
        let mut events = TransmissionEvents { started: first.time, ..TransmissionEvents::default() };
        // A SYN-ACK is selected at its drop, and only while it is still on the device that it came in by.
        events.events.extend(first.packet.is_reply().then(|| PacketEvent { place: Place::Received, ..first.clone() }));
        self.observations += size(&events);
        let mut attempt = Attempt {
            syns: (!first.packet.is_reply()).into(),
            ..Attempt::new(Protocol::Tcp, first.sequence, tuple, events)
        };
        attempt.evicted = self.evicted.take(first.sequence, tuple, first.time);
        let reserved = self.reserved.take();
        let id = match attempt.evicted {
            Some(evicted) => {
                // A SYN that waited for ARP is dropped seconds after it came.
                attempt.syns = evicted.syns.saturating_add(first.drop().is_none().into());
                evicted.id
            }
            None => reserved.unwrap_or_else(|| self.next_id()),
        };
        self.attempts.insert(id, (attempt, Vec::new()));
        self.learn(id, Key::Syn(first.sequence, tuple));
        id
    }

    fn learn(&mut self, id: AttemptId, key: Key) {
        let Some((_, keys)) = self.attempts.get_mut(&id) else { return };
        if keys.contains(&key) {
            return;
        }
        if keys.len() == MAX_KEYS {
            // Each tunnel packet has a header of its own, and only recent ones are still traced.
            let Some(oldest) = keys.iter().position(|key| matches!(key, Key::Outer(_))) else { return };
            self.index.remove(&keys.remove(oldest));
        }
        keys.push(key);
        self.index.insert(key, id);
    }

    fn release_keys(&mut self, id: AttemptId) {
        for key in self.attempts.get_mut(&id).map(|(_, keys)| std::mem::take(keys)).unwrap_or_default() {
            // A later attempt may have been translated to the same tuple.
            if self.index.get(&key) == Some(&id) {
                self.index.remove(&key);
            }
        }
    }

    fn append(&mut self, id: AttemptId, event: PacketEvent, is_on_node: bool) -> Option<AttemptId> {
        let attempt = &mut self.attempts.get_mut(&id)?.0;
        attempt.is_selected |= is_on_node && event.packet.is_request() && event.selected == Selected::Yes;
        let is_again = match is_on_node {
            _ if attempt.protocol == Protocol::Udp => false,
            true => is_retransmission(attempt.latest(), &event),
            // It was dropped in the namespace that made it.
            false => event.selected != Selected::No && event.time.since(attempt.latest().started) >= TRANSIT_TIME,
        };
        if is_again {
            attempt.syns = attempt.syns.saturating_add(1);
            if attempt.transmissions.len() == MAX_TRANSMISSIONS {
                attempt.forgotten_skips += attempt.skips_in(1, self.node);
                self.observations -= size(&attempt.transmissions.remove(1));
            }
            attempt.transmissions.push(TransmissionEvents { started: event.time, ..TransmissionEvents::default() });
        }
        let events = &mut attempt.transmissions.last_mut()?.events;
        if events.len() == MAX_EVENTS {
            return None;
        }
        // Doubling would leave much of the memory that is allowed unused.
        if events.len() == events.capacity() {
            events.reserve_exact(EVENTS_AT_A_TIME);
        }
        events.push(event);
        self.observations += 1;
        Some(id)
    }
}

fn size(transmission: &TransmissionEvents) -> usize {
    transmission.events.len() + transmission.hits.len() + usize::from(transmission.failed_connect.is_some())
}

/// Whether a packet's way through a namespace can start here.
fn is_first_step(event: &PacketEvent) -> bool {
    event.place == Place::Received || event.place == Place::Entered(Hook::Output) && event.tunnel.is_none()
}

fn is_retransmission(latest: &TransmissionEvents, event: &PacketEvent) -> bool {
    let Some(first) = latest.events.first().filter(|_| event.packet == Packet::Syn) else { return false };
    // The same SYN may come by another device, or tracing may have started in the middle of its way.
    let is_much_later = || event.time.since(first.time) >= TRANSIT_TIME && event.tuple == first.tuple;
    // A kernel may skip a tracepoint's program, and still run those in netfilter.
    let may_be_first = is_first_step(event) || event.place == Place::Entered(Hook::Prerouting);
    first.is_at_same_spot(event) || may_be_first && is_much_later()
}
