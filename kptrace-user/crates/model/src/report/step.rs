//! The steps of a report's path.

use bytes::Bytes;
use jiff::Timestamp;
use smol_str::SmolStr;

use crate::{
    event::TunnelKind,
    net::{Address, Hook, Mark},
};

/// A packet at one place on its path, as it was when it left that place.
#[derive(Clone, Debug)]
pub struct Step {
    pub time: Timestamp,
    /// In an attempt that several nodes saw, the one that saw this step, by whose clock it is timed.
    pub node: Option<SmolStr>,
    pub scope: Scope,
    pub place: StepPlace,
    pub packet: StepPacket,
    pub verdict: StepVerdict,
    pub in_device: Option<SmolStr>,
    pub out_device: Option<SmolStr>,
    /// For an ICMP error, the source and destination of the SYN that it quotes.
    pub source: Address,
    pub destination: Address,
    pub mark: Mark,
    pub tunnel: Option<StepTunnel>,
    pub icmp: Option<String>,
    pub drop_reason: Option<SmolStr>,
    /// The packet's headers, from its first IP header on.
    pub headers: Bytes,
}

/// Whose network namespace a step is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Node,
    Pod,
    ClientPod,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepPlace {
    Received,
    Sent,
    /// A drop outside any hook that kptrace can see.
    Kernel,
    Hook(Hook),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepPacket {
    Syn,
    SynAck,
    Reset,
    IcmpError,
    Datagram,
    Reply,
    /// After the handshake, from the client.
    Segment,
    ServerSegment,
}

impl StepPacket {
    /// Whether it opens an attempt.
    pub fn is_request(self) -> bool {
        matches!(self, Self::Syn | Self::Datagram)
    }

    /// A reset or an ICMP error may come from either side.
    pub fn is_from_client(self) -> bool {
        self.is_request() || self == Self::Segment
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepVerdict {
    Passed,
    Dropped,
    /// It entered the hook and neither came out nor was dropped, as with IPVS, NFQUEUE or a bridge.
    Taken,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepTunnel {
    pub kind: TunnelKind,
    pub source: Address,
    pub destination: Address,
}
