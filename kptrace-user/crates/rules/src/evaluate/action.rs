//! What a rule's action does to a packet.

use super::{AddressType, Branch, Effect, End, Ip, Packet, Tracking, Translation};
use crate::rule::{Action, Choice, Nat, Side};

pub fn apply<'d>(action: &'d Action, branch: &mut Branch<'d>) -> Effect<'d> {
    let (packet, memory) = (&mut branch.packet, &mut branch.memory);
    match action {
        Action::None => Effect::None,
        Action::Accept => Effect::Accept,
        Action::Drop => Effect::Drop,
        Action::Return => Effect::Return,
        Action::Reject(with) => Effect::Reject { with: with.as_deref() },
        Action::Jump(chain) | Action::Goto(chain) => Effect::Jump(chain),
        Action::SetMark(value) => match packet.value(value).mark() {
            Some(to) => Effect::Mark { from: std::mem::replace(&mut packet.mark, to), to },
            None => Effect::None,
        },
        Action::SetCtMark(value) => {
            if let (Some(mark), Tracking::Tracked(connection)) = (packet.value(value).mark(), &mut packet.tracking) {
                connection.mark = mark;
            }
            Effect::None
        }
        Action::Nat(nat) => translate(packet, nat),
        // Only the first of these counts, and only before conntrack has seen the packet.
        Action::NoTrack | Action::CtTemplate if !std::mem::take(&mut memory.may_be_untracked) => Effect::None,
        Action::CtTemplate => Effect::None,
        Action::NoTrack => {
            packet.tracking = Tracking::Untracked;
            Effect::NoTrack
        }
        Action::ChangeIpset => {
            memory.has_changed_ipsets = true;
            Effect::None
        }
        Action::Map { .. } | Action::Divert | Action::Unknown => Effect::Unknown,
    }
}

fn translate(packet: &mut Packet, nat: &Nat) -> Effect<'static> {
    let from = packet.end(nat.side);
    let (ip, address_type) = match nat.ip {
        Choice::Kept => (from.ip, from.address_type),
        Choice::Fixed(ip) => (Ip::Is(ip), None),
        Choice::Local => (Ip::Unknown, Some(AddressType::Local)),
        Choice::Unknown => (Ip::Unknown, None),
    };
    let port = match (nat.side, nat.port) {
        (Side::Destination, Choice::Kept) => from.port,
        (Side::Destination, Choice::Fixed(port)) => Some(port),
        // The kernel picks another source port whenever this one is taken.
        _ => None,
    };
    let to = End { ip, port, address_type };
    if let Tracking::Tracked(connection) = &mut packet.tracking {
        *(if nat.side == Side::Source { &mut connection.snat } else { &mut connection.dnat }) = difference(from, to);
    }
    *(if nat.side == Side::Source { &mut packet.source } else { &mut packet.destination }) = to;
    if nat.side == Side::Source { Effect::Snat(to) } else { Effect::Dnat(to) }
}

/// A translation to the same address and port does not count as one.
fn difference(from: End, to: End) -> Translation {
    fn differ<T: PartialEq>(one: Option<T>, other: Option<T>) -> Option<bool> {
        Some(one? != other?)
    }
    let (ip, port) = (differ(from.ip.exact(), to.ip.exact()), differ(from.port, to.port));
    match (ip, port, differ(from.address_type, to.address_type)) {
        (Some(true), ..) | (_, Some(true), _) | (.., Some(true)) => Translation::Changed,
        (Some(false), Some(false), _) => Translation::Unchanged,
        _ => Translation::Unknown,
    }
}
