//! What conntrack knows of a packet.

use super::{End, MarkBits, Truth};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tracking {
    Tracked(Connection),
    Untracked,
    /// It has no entry, as a SYN-ACK whose SYN went another way.
    Invalid,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Connection {
    pub stage: Stage,
    /// The ends of its first packet, before any NAT.
    pub client: End,
    pub server: End,
    pub dnat: Translation,
    pub snat: Translation,
    pub mark: MarkBits,
}

impl Connection {
    /// The entry that a first packet creates.
    pub fn first(client: End, server: End) -> Self {
        let pending = Translation::Pending;
        Self { stage: Stage::New, client, server, dnat: pending, snat: pending, mark: MarkBits::ZERO }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// From the client, and nothing has come back yet.
    New,
    /// From the client, which may have had an answer: a repeated SYN, or a tunnel's later packet.
    Repeated,
    /// From the client, after the handshake.
    Established,
    Reply,
    /// An ICMP error about one of its packets.
    Related,
}

/// What NAT has done to one end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Translation {
    /// The nat chains for this end are yet to run. They run once for each connection.
    Pending,
    Unchanged,
    Changed,
    /// They have run, with an unknown result.
    Unknown,
}

impl Translation {
    pub(super) fn is_changed(self) -> Truth {
        match self {
            Self::Pending | Self::Unchanged => Truth::No,
            Self::Changed => Truth::Yes,
            Self::Unknown => Truth::Undecided,
        }
    }
}
