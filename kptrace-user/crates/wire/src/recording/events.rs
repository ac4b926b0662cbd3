//! The parts of a `seen` or `hit` line.

use std::net::IpAddr;

use model::event;
use smol_str::SmolStr;

use crate::net::{Hook, TunnelKind, Tuple};

frozen! {
    enum Place = event::Place { Received, Entered(Hook), Passed(Hook), Sent, Dropped(Drop), }

    struct Drop = event::Drop {
        reason: Option<SmolStr>,
        location: CodeLocation,
    }

    newtype CodeLocation(u64) = event::CodeLocation;

    enum Packet = event::Packet { Syn, SynAck, Reset, IcmpError(IcmpError), ClientReset, }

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
