//! The parts of a `seen`, `hit` or `connect` line.

use std::net::IpAddr;

use model::{dns, event};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{
    Frozen,
    net::{Hook, Mark, Moment, Namespace, Process, ResponseCode, TunnelKind, Tuple},
};

/// A boolean, or a word for what is selected only in some cases.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Selected {
    IfFailing,
    #[serde(untagged)]
    Always(bool),
}

impl Frozen for Selected {
    type Model = event::Selected;

    fn from_model(selected: &event::Selected) -> Self {
        match selected {
            event::Selected::IfFailing => Self::IfFailing,
            selected => Self::Always(*selected == event::Selected::Yes),
        }
    }

    fn into_model(self) -> event::Selected {
        match self {
            Self::IfFailing => event::Selected::IfFailing,
            Self::Always(true) => event::Selected::Yes,
            Self::Always(false) => event::Selected::No,
        }
    }
}

frozen! {
    enum Place = event::Place { Received, Entered(Hook), Passed(Hook), Sent, Dropped(Drop), }

    struct Drop = event::Drop {
        reason: Option<SmolStr>,
        location: CodeLocation,
        #[serde(skip_serializing_if = "Option::is_none")]
        destination_mac: Option<SmolStr>,
    }

    struct FailedConnect = event::FailedConnect {
        time: Moment,
        namespace: Namespace,
        tuple: Tuple,
        mark: Mark,
        lack: Lack,
        process: Process,
    }

    enum Lack = event::Lack { Route, SourcePort, }

    newtype CodeLocation(u64) = event::CodeLocation;

    enum Packet = event::Packet { Syn, SynAck, Reset, IcmpError(IcmpError), ClientReset, Datagram, Reply, Segment, ServerSegment, }

    #[derive(Default)]
    #[serde(default)]
    struct Udp = event::Udp {
        answers: u32,
        count: u32,
        drops: u32,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        is_fragment: bool,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        is_conntrack_reply: bool,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        has_seen_reply: bool,
        dns: Option<DnsHeader>,
    }

    struct DnsHeader = dns::Header {
        id: u16,
        response: Option<ResponseCode>,
    }

    struct IcmpError = event::IcmpError {
        sender: IpAddr,
        kind: u8,
        code: u8,
    }

    struct Tunnel = event::Tunnel {
        kind: TunnelKind,
        outer: OuterHeader,
    }

    struct OuterHeader = event::OuterHeader {
        tuple: Tuple,
        id: u16,
    }

    enum Conntrack = event::Conntrack { None, Untracked, New, Confirmed, #[serde(other)] Opaque, }

    struct Device = event::Device {
        index: u32,
        name: SmolStr,
        mtu: u32,
    }

    enum TracedPacket = event::TracedPacket {
        Syn { sequence: u32, tuple: Tuple },
        Reply { sequence: u32, tuple: Tuple },
        Outer(OuterHeader),
    }

    enum Verdict = event::Verdict { Accept, Drop, Queue, Stolen, Continue, }
}
