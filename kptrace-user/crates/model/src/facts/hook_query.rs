//! A packet on one hook, as a question for the evaluator.

use std::net::IpAddr;

use smol_str::SmolStr;

use crate::net::{Family, Hook, Mark, Protocol};

/// How a packet entered a hook, and what became of it. What differs from one connection to the next
/// is left out for as long as the answer does not depend on it, so that like attempts share one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HookQuery {
    pub hook: Hook,
    pub family: Family,
    pub kind: Kind,
    pub entered: State,
    /// When it was dropped, or left the hook.
    pub ended: State,
    pub input: Port,
    pub output: Port,
    pub entry: Entry,
    pub may_be_from_ipvs: bool,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Syn,
    SynAck,
    /// From a flow's client, or the outer packet of VXLAN or Geneve.
    Udp,
    UdpReply,
    /// The outer packet of IPIP, which has no ports.
    Ipip,
    /// TCP after the handshake, from the client and from the server.
    Segment,
    ServerSegment,
    /// The ICMP error that says that a segment was too big.
    TooBig,
}

impl Kind {
    pub fn request(protocol: Protocol) -> Self {
        if protocol == Protocol::Udp { Self::Udp } else { Self::Syn }
    }

    /// What a server answers this with.
    pub fn answer(self) -> Self {
        if self == Self::Udp { Self::UdpReply } else { Self::SynAck }
    }

    pub fn is_answer(self) -> bool {
        matches!(self, Self::SynAck | Self::UdpReply | Self::ServerSegment)
    }

    pub fn has_ports(self) -> bool {
        !matches!(self, Self::Ipip | Self::TooBig)
    }

    pub fn protocol(self, family: Family) -> u8 {
        match self {
            Self::TooBig if family == Family::Ipv4 => 1,
            Self::TooBig => 58,
            Self::Syn | Self::SynAck | Self::Segment | Self::ServerSegment => 6,
            Self::Udp | Self::UdpReply => 17,
            Self::Ipip => 4,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fate {
    Passed,
    /// It passed, and the question is which rules accepted it by its port.
    Accepted,
    /// With no answer seen. A REJECT can do this too, since the kernel limits the rate of its answers.
    Dropped,
    Rejected,
    /// A rule handed it to a queue that took nothing.
    Queued,
}

/// What rules can change in a packet. `None` stands for unknown, here and in a [`Party`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct State {
    pub source: Party,
    pub destination: Party,
    pub mark: Option<Mark>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Party {
    pub ip: Option<IpAddr>,
    pub port: Option<u16>,
    pub is_local: Option<bool>,
}

/// A packet's input or output device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Port {
    Plain(SmolStr),
    /// Which of its ports is not known.
    Bridge(SmolStr),
    Absent,
    Unknown,
}

impl Port {
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Plain(name) | Self::Bridge(name) => Some(name),
            Self::Absent | Self::Unknown => None,
        }
    }
}

/// What conntrack makes of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Entry {
    /// `is_new` says whether this packet creates the entry. Each translation is `None` if not known.
    Tracked {
        is_new: bool,
        client: Party,
        server: Party,
        has_dnat: Option<bool>,
        has_snat: Option<bool>,
    },
    Untracked,
    Invalid,
    Unknown,
}
