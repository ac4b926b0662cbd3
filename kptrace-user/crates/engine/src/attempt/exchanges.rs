//! Decides which exchange of a UDP flow a packet event belongs to.
//!
//! The probes give each followed datagram a number, and follow as many replies in a flow as they have followed
//! requests. In a fast flow those need not be the replies to these very requests, but they show as well that it works.

use std::{collections::VecDeque, net::IpAddr, time::Duration};

use foldhash::HashMap;
use model::{
    event::{Packet, PacketEvent, Place, Selected},
    net::{Address, Hook, Tuple},
    time::Moment,
};

use super::{Attempt, AttemptId};

/// More than the probes follow of one flow while an exchange is open.
const MAX_SEQUENCES: usize = 256;
const MAX_DEPARTURES: usize = 4096;
/// Longer than a host takes to refuse a datagram.
const REFUSAL_TIME: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Exchanges {
    /// Each packet's flow and exchange. They stay while any exchange of the flow is open, since a reply names the latest request.
    by_sequence: HashMap<u32, (Tuple, AttemptId)>,
    flows: HashMap<Tuple, OpenExchanges>,
    departures: HashMap<Tuple, Departure>,
    /// Oldest first.
    departed: VecDeque<Tuple>,
}

#[derive(Default)]
struct OpenExchanges {
    /// Oldest first.
    ids: Vec<AttemptId>,
    sequences: VecDeque<u32>,
}

/// When a client's datagram first left with a source that SNAT gave it.
#[derive(Clone, Copy, Debug)]
pub struct Departure {
    pub client: Address,
    pub left_at: Moment,
}

impl Exchanges {
    /// `None` for the first event of a request, and for one that is of no open exchange.
    pub fn of<'a>(&mut self, event: &PacketEvent, get: impl Fn(AttemptId) -> Option<&'a Attempt>) -> Option<AttemptId> {
        if let Some((_, id)) = self.by_sequence.get(&event.sequence) {
            return Some(*id).filter(|_| event.selected == Selected::No);
        }
        let &(flow, _) = self.by_sequence.get(&event.udp?.answers).filter(|_| event.packet.is_reply())?;
        let open = self.flows.get(&flow)?.ids.iter().filter_map(|id| Some((*id, get(*id)?)));
        let rank = |(_, attempt): &(_, &Attempt)| {
            let has_reply = attempt.latest().events.iter().any(|seen| seen.packet.is_reply());
            (!has_reply, has_same_dns_id(attempt, event))
        };
        // Of equals the latest, or else a flow that works again would give each reply to a request that has long gone.
        let (id, _) = open.filter(|(_, attempt)| may_answer(attempt, event)).max_by_key(rank)?;
        self.learn(event.sequence, flow, id);
        Some(id)
    }

    /// Returns its flow, if the event is the first of a selected request.
    pub fn open(&mut self, first: &PacketEvent, id: AttemptId) -> Option<Tuple> {
        let flow = first.origin.unwrap_or(first.tuple);
        let is_for_many = flow.destination.ip.is_multicast() || flow.destination.ip == IpAddr::from([255; 4]);
        let is_reply =
            first.udp?.dns.is_some_and(|dns| dns.response.is_some()) || self.flows.contains_key(&flow.reversed());
        if first.selected == Selected::No || is_for_many || is_reply {
            return None;
        }
        self.flows.entry(flow).or_default().ids.push(id);
        self.learn(first.sequence, flow, id);
        Some(flow)
    }

    pub fn close(&mut self, flow: Tuple, id: AttemptId) {
        let Some(open) = self.flows.get_mut(&flow) else { return };
        open.ids.retain(|other| *other != id);
        if open.ids.is_empty() {
            let sequences = self.flows.remove(&flow).into_iter().flat_map(|open| open.sequences);
            sequences.for_each(|sequence| _ = self.by_sequence.remove(&sequence));
        }
    }

    fn learn(&mut self, sequence: u32, flow: Tuple, id: AttemptId) {
        let sequences = &mut self.flows.entry(flow).or_default().sequences;
        if sequences.len() == MAX_SEQUENCES {
            sequences.pop_front().and_then(|oldest| self.by_sequence.remove(&oldest));
        }
        sequences.push_back(sequence);
        self.by_sequence.insert(sequence, (flow, id));
    }

    /// For an event on the node.
    pub fn note_departure(&mut self, flow: Tuple, event: &PacketEvent) {
        let has_left_with_snat =
            event.packet == Packet::Datagram && event.place == Place::Sent && event.tuple.source != flow.source;
        if !has_left_with_snat || self.departure(event.tuple).is_some_and(|known| known.client == flow.source) {
            return;
        }
        if self.departures.insert(event.tuple, Departure { client: flow.source, left_at: event.time }).is_none() {
            self.departed.push_back(event.tuple);
        }
        if self.departed.len() > MAX_DEPARTURES {
            self.departed.pop_front().and_then(|oldest| self.departures.remove(&oldest));
        }
    }

    pub fn departure(&self, translated: Tuple) -> Option<Departure> {
        self.departures.get(&translated).copied()
    }
}

fn has_same_dns_id(attempt: &Attempt, reply: &PacketEvent) -> bool {
    let id = |event: &PacketEvent| Some(event.udp?.dns?.id);
    id(reply).is_some() && attempt.requests().find_map(id) == id(reply)
}

/// Whether the reply fits the way that the request took. It may be the reply to one that was not followed, and fared otherwise.
fn may_answer(attempt: &Attempt, reply: &PacketEvent) -> bool {
    let Some(last) = attempt.requests().next_back() else { return false };
    let last_there = attempt.requests().rfind(|seen| seen.namespace == reply.namespace);
    let has_tuple =
        attempt.requests().any(|seen| seen.tuple == reply.request_tuple()) || attempt.tuple == reply.request_tuple();
    if reply.packet == Packet::Reply {
        let is_from_its_server =
            last.namespace == reply.namespace && last.place != Place::Sent && reply.place != Place::Received;
        let is_stopped = last
            .drop()
            .is_some_and(|drop| drop.reason.as_deref().is_some_and(|it| it != "NOT_SPECIFIED" && it != "OTHERHOST"));
        return has_same_dns_id(attempt, reply) || (has_tuple || is_from_its_server) && !is_stopped;
    }
    let is_prompt = reply.time.since(last.time) < REFUSAL_TIME;
    match (reply.place == Place::Received, last_there.map(|seen| &seen.place)) {
        (_, None) => false,
        // From a pod of this node it comes at once.
        (true, Some(place)) => {
            *place == Place::Sent && (is_prompt || last.namespace == reply.namespace || last.tunnel.is_some())
        }
        (false, Some(Place::Sent)) => false,
        // It may have waited for ARP.
        (false, Some(place)) => {
            is_prompt
                || matches!(place, Place::Passed(Hook::Postrouting) | Place::Received)
                    && last.namespace == attempt.latest().events[0].namespace
        }
    }
}
