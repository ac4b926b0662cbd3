//! All the packet events of an answered handshake, in one small record.
//!
//! One client's handshakes with one endpoint differ in little but their times, ports and headers. The rest is kept
//! once, in a template.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;

use crate::{
    event::{Packet, PacketEvent},
    net::Tuple,
    time::Moment,
};

/// A longer path is no ordinary handshake.
pub const MAX_EVENTS: usize = 128;

#[derive(Debug)]
pub struct Template {
    /// A later template may take it over.
    pub number: u8,
    /// With no time, sequence number or headers. Each [number that varies](renumber) is an index into a handshake's.
    pub events: Vec<PacketEvent>,
    /// Where each event's are among a handshake's.
    pub headers: Vec<Range<u16>>,
}

#[derive(Clone, Debug)]
pub struct Handshake {
    pub template: Arc<Template>,
    pub sequence: u32,
    /// One for each of the template's events, of which there is at least one.
    pub times: Vec<Moment>,
    /// Each is there once, so the template also says which are equal.
    pub numbers: Vec<u64>,
    pub headers: Bytes,
}

impl Handshake {
    /// Takes out of `events` what varies. `template` is given what is left, with the places of their headers.
    pub fn new(
        events: &mut [PacketEvent],
        template: impl FnOnce(&[PacketEvent], Vec<Range<u16>>) -> Arc<Template>,
    ) -> Self {
        let (sequence, times) = (events[0].sequence, events.iter().map(|event| event.time).collect());
        let (mut numbers, mut headers) = (Vec::with_capacity(8), Vec::with_capacity(events.len() * 32));
        let (mut places, mut start) = (Vec::with_capacity(events.len()), 0);
        for event in &mut *events {
            let own = std::mem::take(&mut event.headers);
            if headers[start..] != own {
                start = headers.len();
                headers.extend_from_slice(&own);
            }
            places.push(start as u16..headers.len() as u16);
            (event.time, event.sequence) = (Moment(0), 0);
            renumber(event, |number| {
                let index = numbers.iter().position(|known| *known == number).unwrap_or(numbers.len());
                numbers.extend((index == numbers.len()).then_some(number));
                index as u64
            });
        }
        Self { template: template(events, places), sequence, times, numbers, headers: headers.into() }
    }

    pub fn started(&self) -> Moment {
        self.times[0]
    }

    /// As the client sent it.
    pub fn tuple(&self) -> Tuple {
        let first = &self.template.events[0];
        let mut tuple = first.origin.unwrap_or(first.tuple);
        tuple.source.port = self.number(tuple.source.port.into()) as u16;
        tuple
    }

    pub fn last_seen(&self) -> Moment {
        self.times.iter().copied().max().unwrap_or_default()
    }

    /// What stands for an index in the template.
    pub fn number(&self, index: u64) -> u64 {
        self.numbers.get(index as usize).copied().unwrap_or_default()
    }

    pub fn headers_of(&self, event: usize) -> Bytes {
        let place = self.template.headers.get(event).map(|place| place.start.into()..place.end.into());
        place
            .filter(|place| self.headers.get(place.clone()).is_some())
            .map_or(Bytes::new(), |it| self.headers.slice(it))
    }

    pub fn event(&self, index: usize) -> PacketEvent {
        let mut event = self.template.events[index].clone();
        (event.time, event.sequence, event.headers) = (self.times[index], self.sequence, self.headers_of(index));
        renumber(&mut event, |index| self.number(index));
        event
    }

    /// Exactly those that it was made of.
    pub fn events(&self) -> impl Iterator<Item = PacketEvent> {
        (0..self.times.len()).map(|index| self.event(index))
    }
}

/// Replaces each number that differs from one handshake to the next: the buffer, the client's ports, and a tunnel's.
fn renumber(event: &mut PacketEvent, mut replace: impl FnMut(u64) -> u64) {
    event.buffer = replace(event.buffer);
    let mut replace = |number: &mut u16| *number = replace((*number).into()) as u16;
    replace(if event.packet == Packet::Syn { &mut event.tuple.source.port } else { &mut event.tuple.destination.port });
    if let Some(origin) = &mut event.origin {
        replace(&mut origin.source.port);
    }
    if let Some(tunnel) = &mut event.tunnel {
        replace(&mut tunnel.outer.tuple.source.port);
        replace(&mut tunnel.outer.id);
    }
}
