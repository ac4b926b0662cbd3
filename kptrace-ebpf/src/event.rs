//! The record that a probe writes for each packet event of a handshake packet or a followed datagram.

use bytemuck::{Pod, Zeroable};

use crate::Address;

/// Room for a packet's headers: enough for IPv6 and TCP with options inside VXLAN over IPv4.
pub const HEADER_ROOM: usize = 144;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Event {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    /// The address of the packet's buffer. The kernel reuses it as soon as the packet is freed.
    pub buffer: u64,
    /// For a drop, the address of the code that freed the packet.
    pub drop_location: u64,
    /// For a SYN-ACK still tied to its listening socket, that socket's inode.
    pub listener: u64,
    /// The inode of the network namespace, or 0 when the packet has neither device nor socket.
    pub namespace: u32,
    pub mark: u32,
    /// The sequence number of the SYN that this packet is, answers or quotes. In UDP, a number that the probes give the packet.
    pub sequence: u32,
    pub drop_reason: u32,
    pub input: Device,
    pub output: Device,
    pub packet: Packet,
    /// The connection's tuple before any NAT, from conntrack. Its `version` is 0 if there is none.
    pub origin: Flow,
    /// Zeros in TCP.
    pub datagram: Datagram,
    /// For a SYN-ACK with an `origin`, the source that conntrack expects of a reply: the real server.
    pub server: Address,
    /// In network order.
    pub server_port: u16,
    /// For a drop, the address that the frame was sent to. Zeros if it has no link header.
    pub destination_mac: [u8; 6],
    /// One of [`point`].
    pub point: u8,
    /// The netfilter hook's number, at [`point::HOOK_ENTERED`] and [`point::HOOK_PASSED`].
    pub hook: u8,
    /// One of [`conntrack`].
    pub conntrack: u8,
    /// One of [`selected`]. Only a selected packet may open an attempt.
    pub selected: u8,
    pub headers_length: u32,
    /// The packet from its first IP header to the end of its TCP or UDP header. Of a payload, only DNS's fixed header.
    pub headers: [u8; HEADER_ROOM],
}

/// What the probes know of a UDP packet besides its headers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Datagram {
    /// For a reply or an ICMP error, the `sequence` of the flow's latest request that was followed.
    pub answers: u32,
    /// For a request, how many its flow has had, with this one.
    pub count: u32,
    /// How many of those were dropped without being followed.
    pub drops: u32,
    /// Any of [`datagram_flag`].
    pub flags: u32,
}

pub mod datagram_flag {
    pub const REPLY: u32 = 1;
    /// Its flow is DNS's, so its headers end with DNS's.
    pub const DNS: u32 = 2;
    /// Only its first fragment is here.
    pub const FRAGMENT: u32 = 4;
    /// To conntrack, it travels in its flow's reply direction.
    pub const CONNTRACK_REPLY: u32 = 8;
    /// Conntrack has seen a reply in its flow.
    pub const SEEN_REPLY: u32 = 16;
}

/// A `connect()` that failed before it made a packet. Its size tells it from an [`Event`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct FailedConnect {
    pub time: u64,
    pub flow: Flow,
    pub namespace: u32,
    pub mark: u32,
    pub pid: u32,
    /// One of [`lack`].
    pub lack: u32,
    pub process: [u8; 16],
}

/// What the headers of a followed packet say.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Packet {
    /// For an ICMP error, the tuple of the packet that it quotes.
    pub flow: Flow,
    /// The outer header of a tunnel packet.
    pub outer: Flow,
    /// Who sent an ICMP error.
    pub icmp_sender: Address,
    /// The outer header's IPv4 identification, in network order.
    pub outer_id: u16,
    /// Where the TCP or UDP header starts, counted from the first IP header.
    pub transport_offset: u16,
    /// One of [`kind`].
    pub kind: u8,
    /// One of [`tunnel`].
    pub tunnel: u8,
    pub icmp_type: u8,
    pub icmp_code: u8,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Flow {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    /// The IP version: 4 or 6.
    pub version: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Device {
    /// 0 if there is no device.
    pub index: u32,
    pub mtu: u32,
    pub name: [u8; 16],
}

/// The counters of what could not be kept.
pub mod lost {
    /// Packet events of a followed packet.
    pub const EVENTS: u32 = 0;
    /// Selected SYNs, and datagrams whose turn it was, that were not followed at all.
    pub const SYNS: u32 = 1;
    /// New connections for which there was no room.
    pub const CONNECTIONS: u32 = 2;
    pub const KINDS: u32 = 3;
}

/// What a `connect()` did not get.
pub mod lack {
    pub const ROUTE: u32 = 1;
    pub const SOURCE_PORT: u32 = 2;
}

/// Whether the selection asks for a packet.
pub mod selected {
    pub const NO: u8 = 0;
    pub const YES: u8 = 1;
    /// Only if its attempt fails.
    pub const IF_FAILING: u8 = 2;
    /// Only in the map of targets, added to `YES`: UDP to this one is DNS, whatever its port.
    pub const DNS: u8 = 0x80;
}

/// Where a packet was seen.
pub mod point {
    pub const RECEIVED: u8 = 1;
    pub const HOOK_ENTERED: u8 = 2;
    pub const HOOK_PASSED: u8 = 3;
    pub const SENT: u8 = 4;
    pub const DROPPED: u8 = 5;
}

/// A packet's part in the handshake, or in a UDP flow.
pub mod kind {
    pub const SYN: u8 = 1;
    pub const SYN_ACK: u8 = 2;
    /// The server's reset, which acknowledges the SYN.
    pub const RESET: u8 = 3;
    pub const ICMP_ERROR: u8 = 4;
    /// The client's reset in answer to a SYN-ACK, as from a half-open scan.
    pub const CLIENT_RESET: u8 = 5;
    pub const DATAGRAM: u8 = 6;
    /// An ICMP error that quotes a datagram.
    pub const DATAGRAM_ERROR: u8 = 7;
}

pub mod tunnel {
    pub const NONE: u8 = 0;
    pub const VXLAN: u8 = 1;
    pub const GENEVE: u8 = 2;
    pub const IPIP: u8 = 3;
}

/// What conntrack had attached to a packet.
pub mod conntrack {
    pub const NONE: u8 = 0;
    pub const UNTRACKED: u8 = 1;
    /// An entry that this packet is creating, so the nat chains run for it.
    pub const NEW: u8 = 2;
    /// An entry that was already in the table, so the nat chains are skipped.
    pub const CONFIRMED: u8 = 3;
    /// An entry that cannot be read, because the kernel has no BTF for conntrack.
    pub const OPAQUE: u8 = 4;
}
