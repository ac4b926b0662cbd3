//! What the probes keep of an established TCP connection, and the record that they write when something happens to it.

use bytemuck::{Pod, Zeroable};

use crate::event::{Device, Flow};

/// How many connections the kernel side follows at once.
pub const MAX_CONNECTIONS: u32 = 131_072;

/// Times in a [`Connection`] are `CLOCK_MONOTONIC` shifted by this, which makes them about milliseconds.
pub const TICK_SHIFT: u32 = 20;

/// Room for IPv6 and TCP with options inside VXLAN over IPv6.
pub const HEADER_ROOM: usize = 176;

/// Its size tells it from the other records.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Incident {
    pub time: u64,
    pub drop_location: u64,
    pub connection: Connection,
    pub device: Device,
    /// The index of the device that the packet came in by, or 0.
    pub input_index: u32,
    pub namespace: u32,
    pub mark: u32,
    pub drop_reason: u32,
    /// Where the segment's IP header starts: after a tunnel's headers, or inside an ICMP error.
    pub offset: u16,
    pub headers_length: u16,
    /// One of [`kind`].
    pub kind: u8,
    /// One of [`crate::event::point`].
    pub point: u8,
    /// One of [`crate::event::conntrack`].
    pub conntrack: u8,
    /// Which end sent the segment: [`CLIENT`] or [`SERVER`].
    pub sender: u8,
    pub headers: [u8; HEADER_ROOM],
}

pub const CLIENT: u8 = 0;
pub const SERVER: u8 = 1;

/// With the kernel's own overhead, it fits an allocation of 256 bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Connection {
    /// The hash of the client's address and port.
    pub client: u64,
    /// The key of `translated`, or 0 if that is no other tuple.
    pub alias: u64,
    pub original: Flow,
    /// As its requests are after this node's NAT.
    pub translated: Flow,
    /// By [`CLIENT`] and [`SERVER`].
    pub senders: [Sender; 2],
    /// That of its SYN, if `flags` has [`flag::HANDSHAKE_SEEN`].
    pub sequence: u32,
    pub first_seen: u32,
    /// When the allowance of drops and ICMP errors that are told began, and how much of it is used.
    pub drops_since: u32,
    pub drops_told: u8,
    /// One of [`crate::event::selected`].
    pub selected: u8,
    /// Any of [`flag`].
    pub flags: u16,
}

/// What one end has sent, and what the other has acknowledged of it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Sender {
    /// The sequence number after all that it has sent.
    pub next: u32,
    pub acknowledged: u32,
    /// While `state` is not [`state::FLOWING`], the sequence number at which it is stuck, and since when.
    pub stuck_at: u32,
    pub stuck_since: u32,
    pub told_at: u32,
    /// The end of the packet of `pending_size`.
    pub pending_end: u32,
    /// The size of the largest packet that was acknowledged, and of a larger one that is on its way.
    pub largest_passed: u16,
    pub pending_size: u16,
    /// One of [`state`].
    pub state: u8,
    /// 1 if user space has been told of that state.
    pub is_told: u8,
    /// That of its latest segment as it came to the node, or 0 if none has.
    pub time_to_live: u8,
    pub has_finished: u8,
}

pub mod state {
    /// No segment has shown its sequence numbers yet.
    pub const UNKNOWN: u8 = 0;
    pub const FLOWING: u8 = 1;
    pub const RETRANSMITTING: u8 = 2;
    /// A segment has come without those before it.
    pub const GAP: u8 = 3;
    /// The other end's window is closed.
    pub const BLOCKED: u8 = 4;
}

pub mod flag {
    pub const HANDSHAKE_SEEN: u16 = 1;
    pub const ESTABLISHED: u16 = 2;
    /// The node has reset it in answer to a segment, whose drop is still to come.
    pub const RESET_BY_NODE: u16 = 4;
}

pub mod kind {
    pub const NONE: u8 = 0;
    pub const RETRANSMISSION: u8 = 1;
    pub const GAP: u8 = 2;
    pub const ZERO_WINDOW: u8 = 3;
    /// An acknowledgement that ends one of those three.
    pub const PROGRESS: u8 = 4;
    pub const RESET: u8 = 5;
    pub const DROP: u8 = 6;
    pub const ICMP_ERROR: u8 = 7;
    /// A segment for which conntrack has made a new entry.
    pub const NEW_ENTRY: u8 = 8;
    /// A segment that leaves without the NAT that its connection has.
    pub const UNTRANSLATED: u8 = 9;
}
