//! What the kernel was seen to do to a TCP connection after its handshake.

use std::time::Duration;

use bytes::Bytes;

use crate::{
    event::{Conntrack, Device, Drop, IcmpError, Place, Selected, Tunnel},
    net::{Mark, Namespace, Tuple},
    report::Direction,
    time::Moment,
};

/// One segment that matters, at one place.
#[derive(Clone, Debug, PartialEq)]
pub struct Incident {
    pub time: Moment,
    pub kind: Kind,
    pub connection: Connection,
    /// That of the segment. For an ICMP error, that of the one which it quotes.
    pub direction: Direction,
    pub segment: Segment,
    /// The end whose data it is about. For a zero window or progress, that is not the one that sent the segment.
    pub sender: Sender,
    /// As in the segment's header.
    pub tuple: Tuple,
    pub tunnel: Option<Tunnel>,
    /// No hook is among them.
    pub place: Place,
    pub namespace: Option<Namespace>,
    pub device: Option<Device>,
    /// The index of the device that it came in by. 0 if it is only just arriving, or was made in this namespace.
    pub input_index: u32,
    pub mark: Mark,
    pub conntrack: Conntrack,
    pub headers: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Data is sent again and again, and not acknowledged.
    Retransmission,
    /// Data has come without what was sent before it.
    Gap,
    /// The receiver's window has stayed closed.
    ZeroWindow,
    /// An acknowledgement that ends one of those three.
    Progress,
    Reset,
    Drop,
    /// `mtu` has a meaning only if the packet was too big.
    IcmpError {
        error: IcmpError,
        mtu: u16,
    },
    /// Conntrack has made a new entry for the segment.
    NewEntry,
    /// It leaves without the NAT that its connection has.
    Untranslated,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Connection {
    /// As the client sent its SYN.
    pub tuple: Tuple,
    /// The same after this node's NAT.
    pub translated: Tuple,
    /// That of its SYN. `None` if its handshake was not seen.
    pub sequence: Option<u32>,
    pub first_seen: Moment,
    pub selected: Selected,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Segment {
    pub sequence: u32,
    pub acknowledged: Option<u32>,
    /// Of the whole IP packet, and of its data.
    pub size: u16,
    pub length: u16,
    pub time_to_live: u8,
}

/// What one end has sent, and what the other has acknowledged of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sender {
    /// The sequence number after all that it has sent.
    pub next: u32,
    pub acknowledged: u32,
    /// In a retransmission, a gap or a zero window, the sequence number at which it is stuck, and since when.
    pub stuck_at: u32,
    pub stuck_since: Moment,
    /// The size of the largest packet that was acknowledged.
    pub largest_passed: u16,
    /// That of its latest segment other than a reset, or 0.
    pub time_to_live: u8,
}

impl Incident {
    pub fn drop(&self) -> Option<&Drop> {
        if let Place::Dropped(drop) = &self.place { Some(drop) } else { None }
    }

    /// That of the data which it is about.
    pub fn data_direction(&self) -> Direction {
        if matches!(self.kind, Kind::ZeroWindow | Kind::Progress) { self.direction.opposite() } else { self.direction }
    }

    /// Whether this node, or the namespace in which it was dropped, made the packet.
    pub fn is_locally_made(&self) -> bool {
        self.place != Place::Received && self.input_index == 0
    }

    /// Whether the probes learned of the connection by this very segment.
    pub fn is_first_of_connection(&self) -> bool {
        self.connection.sequence.is_none() && self.time.since(self.connection.first_seen) < Duration::from_millis(3)
    }

    /// How far the segment is ahead of the oldest byte that is not acknowledged. It is negative for one behind that.
    pub fn lead(&self) -> i32 {
        self.segment.sequence.wrapping_sub(self.sender.acknowledged) as i32
    }
}
