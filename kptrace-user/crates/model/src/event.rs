//! What the kernel was seen to do: packet events from the probes, and rule hits from its nft trace.

use std::{fmt, net::IpAddr};

use bytes::Bytes;
use smol_str::SmolStr;

use crate::{
    dns,
    facts::{node::Process, rules::TableId},
    net::{Address, Family, Hook, Mark, Namespace, Protocol, SocketId, Tuple},
    time::Moment,
};

/// A handshake packet or a datagram at one place in the kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct PacketEvent {
    pub time: Moment,
    pub place: Place,
    /// `None` deep in TCP, where a packet has neither device nor socket.
    pub namespace: Option<Namespace>,
    /// Tells a packet from its clones. The number is reused once the packet is freed.
    pub buffer: u64,
    /// The sequence number of the SYN that this packet is, answers or quotes. In UDP, a number that the probes give it.
    pub sequence: u32,
    pub packet: Packet,
    /// As in its header; for an ICMP error, that of the packet which it quotes.
    pub tuple: Tuple,
    pub tunnel: Option<Tunnel>,
    /// The connection's tuple before this namespace's NAT, if conntrack has it.
    pub origin: Option<Tuple>,
    pub conntrack: Conntrack,
    pub input: Option<Device>,
    pub output: Option<Device>,
    pub mark: Mark,
    pub selected: Selected,
    /// The socket behind a SYN-ACK.
    pub listener: Option<SocketId>,
    /// For a SYN-ACK, whom conntrack has it come from before any DNAT is undone.
    pub server: Option<Address>,
    pub mss: Option<u16>,
    /// `None` in TCP.
    pub udp: Option<Udp>,
    /// From the first IP header to the end of the TCP, UDP or DNS header.
    pub headers: Bytes,
}

/// What is known of a datagram, or of an ICMP error that quotes one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Udp {
    /// For a reply, the `sequence` of its flow's latest request that was followed.
    pub answers: u32,
    /// For a request, how many its flow has had, with this one.
    pub count: u32,
    /// How many of those were dropped without being followed.
    pub drops: u32,
    /// Only its first fragment is here.
    pub is_fragment: bool,
    /// Whether conntrack has it travel in its flow's reply direction.
    pub is_conntrack_reply: bool,
    /// Whether conntrack has seen a reply in its flow.
    pub has_seen_reply: bool,
    pub dns: Option<dns::Header>,
}

impl PacketEvent {
    pub fn protocol(&self) -> Protocol {
        if self.udp.is_some() { Protocol::Udp } else { Protocol::Tcp }
    }

    pub fn is_fragment(&self) -> bool {
        self.udp.is_some_and(|udp| udp.is_fragment)
    }

    /// The tuple, turned so that the client is its source.
    pub fn request_tuple(&self) -> Tuple {
        match self.packet {
            Packet::SynAck | Packet::Reset | Packet::Reply | Packet::ServerSegment => self.tuple.reversed(),
            _ => self.tuple,
        }
    }

    /// The tuple that routing and rules see: a tunnel packet's outer one.
    pub fn outermost(&self) -> Tuple {
        self.tunnel.map_or(self.tuple, |tunnel| tunnel.outer.tuple)
    }

    pub fn drop(&self) -> Option<&Drop> {
        match &self.place {
            Place::Dropped(drop) => Some(drop),
            _ => None,
        }
    }

    /// The TTL, or IPv6's hop limit, of a packet that is in no tunnel.
    pub fn time_to_live(&self) -> Option<u8> {
        self.headers.get(if self.tuple.source.ip.is_ipv4() { 8 } else { 7 }).copied().filter(|_| self.tunnel.is_none())
    }

    /// Whether both are at the same point of a path, as a packet and its retransmission would be.
    pub fn is_at_same_spot(&self, other: &Self) -> bool {
        self.place == other.place
            && self.packet == other.packet
            && self.namespace == other.namespace
            && self.input == other.input
            && self.output == other.output
            && self.tunnel.is_some() == other.tunnel.is_some()
            && self.tuple == other.tuple
    }
}

/// Whether the selection asks for a packet. Only one that it asks for opens an attempt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selected {
    No,
    Yes,
    /// A SYN for a pod of this node, which another node may have translated from a selected port.
    IfFailing,
}

/// A selected `connect()` that failed before it made a packet.
#[derive(Clone, Debug, PartialEq)]
pub struct FailedConnect {
    pub time: Moment,
    pub namespace: Namespace,
    /// What the kernel had not chosen yet of the source is zeros.
    pub tuple: Tuple,
    pub mark: Mark,
    pub lack: Lack,
    pub process: Process,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lack {
    /// In one routing table. A later one may have had a route.
    Route,
    SourcePort,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    Received,
    /// Before every chain of the hook.
    Entered(Hook),
    /// After every chain of the hook.
    Passed(Hook),
    /// Handed to a device's queue.
    Sent,
    Dropped(Drop),
}

impl Place {
    /// Whether a netfilter program saw it, and not a tracepoint's.
    pub fn is_in_hook(&self) -> bool {
        matches!(self, Self::Entered(_) | Self::Passed(_))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Drop {
    /// The kernel's name without `SKB_DROP_REASON_`. Kernels before 5.17 give none.
    pub reason: Option<SmolStr>,
    pub location: CodeLocation,
    /// The address that its frame was sent to, where that may be the reason.
    pub destination_mac: Option<SmolStr>,
}

/// A place in the kernel's code. It is numbered, so that a recording does not reveal the kernel's layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CodeLocation(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    Syn,
    SynAck,
    Reset,
    IcmpError(IcmpError),
    /// The client's reset in answer to a SYN-ACK.
    ClientReset,
    /// From a UDP flow's client.
    Datagram,
    /// From a UDP flow's server.
    Reply,
    /// From a TCP client, after the handshake. The probes tell of one only as an [incident](crate::incident).
    Segment,
    ServerSegment,
}

impl Packet {
    pub fn is_reply(self) -> bool {
        !matches!(self, Self::Syn | Self::ClientReset | Self::Datagram | Self::Segment)
    }

    pub fn is_request(self) -> bool {
        matches!(self, Self::Syn | Self::Datagram | Self::Segment)
    }

    /// Whether a server has taken the request.
    pub fn is_answer(self) -> bool {
        matches!(self, Self::SynAck | Self::Reply)
    }

    /// Whether both could be the same packet. NAT may rewrite an ICMP error's sender on the way.
    pub fn is_same_kind(self, other: Self) -> bool {
        std::mem::discriminant(&self) == std::mem::discriminant(&other)
    }
}

impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Syn => f.write_str("SYN"),
            Self::SynAck => f.write_str("SYN-ACK"),
            Self::Datagram => f.write_str("datagram"),
            Self::Reply => f.write_str("reply"),
            Self::Segment => f.write_str("segment"),
            Self::ServerSegment => f.write_str("server's segment"),
            Self::Reset | Self::ClientReset => f.write_str("reset"),
            Self::IcmpError(error) => write!(f, "ICMP {}", error.meaning()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IcmpError {
    pub sender: IpAddr,
    pub kind: u8,
    pub code: u8,
}

impl IcmpError {
    pub fn meaning(self) -> IcmpMeaning {
        match (self.sender.is_ipv4(), self.kind, self.code) {
            (true, 3, 0 | 6 | 11) | (false, 1, 0) => IcmpMeaning::NetworkUnreachable,
            (true, 3, 1 | 7 | 12) | (false, 1, 3) => IcmpMeaning::HostUnreachable,
            (true, 3, 3) | (false, 1, 4) => IcmpMeaning::PortUnreachable,
            (true, 3, 9 | 10 | 13) | (false, 1, 1 | 5 | 6) => IcmpMeaning::Prohibited,
            (true, 3, 4) | (false, 2, _) => IcmpMeaning::TooBig,
            (true, 11, _) | (false, 3, _) => IcmpMeaning::TimeExceeded,
            _ => IcmpMeaning::Other { kind: self.kind, code: self.code },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpMeaning {
    NetworkUnreachable,
    HostUnreachable,
    PortUnreachable,
    Prohibited,
    TimeExceeded,
    TooBig,
    Other { kind: u8, code: u8 },
}

impl fmt::Display for IcmpMeaning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NetworkUnreachable => f.write_str("network-unreachable"),
            Self::HostUnreachable => f.write_str("host-unreachable"),
            Self::PortUnreachable => f.write_str("port-unreachable"),
            Self::Prohibited => f.write_str("prohibited"),
            Self::TimeExceeded => f.write_str("time-exceeded"),
            Self::TooBig => f.write_str("too-big"),
            Self::Other { kind, code } => write!(f, "error {kind}/{code}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tunnel {
    pub kind: TunnelKind,
    pub outer: OuterHeader,
}

/// Identifies a tunnel packet without looking inside it, which the nft trace cannot do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OuterHeader {
    /// IPIP has no ports; they are 0.
    pub tuple: Tuple,
    /// IPv4's identification; 0 in IPv6.
    pub id: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TunnelKind {
    Vxlan,
    Geneve,
    Ipip,
}

impl TunnelKind {
    /// The bytes that it adds to an IP packet, without Geneve's options.
    pub fn overhead(self, outer: Family) -> u32 {
        let (ip, rest) = (if outer == Family::Ipv4 { 20 } else { 40 }, if self == Self::Ipip { 0 } else { 30 });
        ip + rest
    }
}

impl fmt::Display for TunnelKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Vxlan => "VXLAN",
            Self::Geneve => "Geneve",
            Self::Ipip => "IPIP",
        })
    }
}

/// What conntrack had attached to a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conntrack {
    None,
    Untracked,
    /// An entry that this packet is creating, so the nat chains run for it.
    New,
    /// An entry that was already in the table, so the nat chains are skipped.
    Confirmed,
    /// An entry that this kernel gives no way to read.
    Opaque,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub index: u32,
    pub name: SmolStr,
    pub mtu: u32,
}

/// A rule that matched a packet, or a chain's policy that decided for it.
#[derive(Clone, Debug, PartialEq)]
pub struct RuleHit {
    /// When it was read: the kernel does not stamp traces.
    pub time: Moment,
    pub packet: TracedPacket,
    pub table: TableId,
    /// The base chain from which the packet reached `chain`.
    pub base_chain: SmolStr,
    pub chain: SmolStr,
    /// `None` for the policy.
    pub handle: Option<u64>,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TracedPacket {
    Syn {
        sequence: u32,
        tuple: Tuple,
    },
    /// A SYN-ACK or reset, with the sequence number and in the direction of its SYN.
    Reply {
        sequence: u32,
        tuple: Tuple,
    },
    Outer(OuterHeader),
}

impl TracedPacket {
    /// How the trace would show this packet. It shows too little of an ICMP error or a datagram to know it by.
    pub fn of(event: &PacketEvent) -> Option<Self> {
        let (sequence, tuple) = (event.sequence, event.request_tuple());
        match (event.tunnel, event.packet) {
            _ if event.udp.is_some() => None,
            (Some(tunnel), _) => Some(Self::Outer(tunnel.outer)),
            (None, Packet::Syn) => Some(Self::Syn { sequence, tuple }),
            (None, Packet::SynAck | Packet::Reset) => Some(Self::Reply { sequence, tuple }),
            (None, _) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    /// Also after a reject, which sends its answer and then drops.
    Drop,
    Queue,
    /// The rule took the packet for itself, as SYNPROXY does.
    Stolen,
    /// A jump, a return, or a rule with no verdict.
    Continue,
}
