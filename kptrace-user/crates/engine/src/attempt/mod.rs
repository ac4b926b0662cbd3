//! Gathers observations into connection attempts. Pure: no I/O and no clock.

mod assembler;
mod evicted;
mod exchanges;
mod skips;
mod transmission;

pub use assembler::{Assembler, AttemptId};
pub use evicted::{Evicted, Reported};
pub use exchanges::Departure;
pub use transmission::{InPod, PacketDrop, PacketPath, PathEvent, Transmission};

use std::time::Duration;

use model::{
    dns,
    event::{FailedConnect, PacketEvent, RuleHit, Udp},
    net::{Protocol, Tuple},
    report::Phase,
    time::Moment,
};

use crate::diagnose::{DNS_PATIENCE, PATIENCE};

/// One exchange: a SYN with its retransmissions, or one datagram of a flow, and whatever answered.
#[derive(Debug)]
pub struct Attempt {
    pub protocol: Protocol,
    /// After the handshake, its one transmission is that of a segment that failed.
    pub phase: Phase,
    pub sequence: u32,
    /// As the client sent it.
    pub tuple: Tuple,
    pub syns: u32,
    /// The first, for which the nat chains ran, and the latest few. Never empty.
    pub transmissions: Vec<TransmissionEvents>,
    /// The skipped tracepoints of the transmissions that are no longer kept.
    forgotten_skips: u32,
    /// What came before `transmissions`, if it was closed to make room and its SYN came again.
    pub evicted: Option<Evicted>,
    /// When the client first answered a SYN-ACK with a reset.
    pub reset_at: Option<Moment>,
    /// Whether a selected SYN was seen on the node. Any other attempt is reported only if it gets a cause.
    pub is_selected: bool,
}

/// One sending of the SYN, and all that was seen until the next.
#[derive(Debug, Default)]
pub struct TransmissionEvents {
    pub started: Moment,
    /// In every namespace. Which of them count is for a [`Transmission`] to say.
    pub events: Vec<PacketEvent>,
    pub hits: Vec<RuleHit>,
    /// In place of any events, if no SYN was made.
    pub failed_connect: Option<Box<FailedConnect>>,
}

impl Attempt {
    pub fn new(protocol: Protocol, sequence: u32, tuple: Tuple, first: TransmissionEvents) -> Self {
        Self {
            protocol,
            phase: Phase::Handshake,
            sequence,
            tuple,
            syns: (protocol == Protocol::Tcp).into(),
            transmissions: vec![first],
            forgotten_skips: 0,
            evicted: None,
            reset_at: None,
            is_selected: false,
        }
    }

    pub fn started(&self) -> Moment {
        self.evicted.map_or(self.transmissions[0].started, |evicted| evicted.started)
    }

    pub fn failed_connect(&self) -> Option<&FailedConnect> {
        self.transmissions[0].failed_connect.as_deref()
    }

    /// The packet events of its latest request, in every namespace.
    pub fn requests(&self) -> impl DoubleEndedIterator<Item = &PacketEvent> + Clone {
        self.latest().events.iter().filter(|event| event.packet.is_request())
    }

    /// As its datagram was first seen.
    pub fn udp(&self) -> Option<Udp> {
        self.requests().next()?.udp
    }

    /// By its port, or because the probes were told so. Its Service may still say so.
    pub fn is_dns(&self) -> bool {
        let is_dns = |event: &PacketEvent| {
            event.udp.is_some_and(|udp| udp.dns.is_some() || event.tuple.destination.port == dns::PORT)
        };
        self.protocol == Protocol::Udp && self.requests().any(is_dns)
    }

    /// How long it may go without an answer before it is called unanswered.
    pub fn patience(&self) -> Duration {
        if self.is_dns() { DNS_PATIENCE } else { PATIENCE }
    }

    pub fn answered_before_eviction(&self) -> Option<Moment> {
        self.evicted?.answered_at
    }

    /// A scanner's SYN has one TCP option at most, and may have the number of its last one.
    fn is_from_a_tcp(&self) -> bool {
        let syn = self.transmissions[0].events.first().filter(|syn| syn.tunnel.is_none());
        let bare = if self.tuple.source.ip.is_ipv4() { 40 } else { 60 };
        syn.is_some_and(|syn| syn.headers.len() > bare + 4)
    }

    /// The time between its last two SYNs.
    pub fn last_gap(&self) -> Option<Duration> {
        let before = self.transmissions.iter().rev().nth(1).map(|transmission| transmission.started);
        Some(self.latest().started.since(before.or(self.evicted.map(|evicted| evicted.last_syn))?))
    }

    pub fn latest(&self) -> &TransmissionEvents {
        &self.transmissions[self.transmissions.len() - 1]
    }

    /// Whether anything was seen that could settle its fate.
    pub fn has_reply_or_drop(&self) -> bool {
        let mut events = self.transmissions.iter().flat_map(|transmission| &transmission.events);
        self.failed_connect().is_some() || events.any(|event| event.packet.is_reply() || event.drop().is_some())
    }
}
