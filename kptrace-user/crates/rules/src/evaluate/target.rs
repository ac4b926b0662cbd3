//! What a rule's target does to a packet.

use std::net::{IpAddr, SocketAddr};

use super::{
    AddressType, Branch, Effect, End, Ip, MarkBits, Packet, Tracking, Translation,
    mark::{Masked, number},
};
use crate::save::{Chain, Table, options::RuleOption};

/// These change nothing that a decided match can see, and let the packet go on.
const HARMLESS: [&str; 17] = [
    "AUDIT",
    "CHECKSUM",
    "CLASSIFY",
    "CONNSECMARK",
    "DSCP",
    "ECN",
    "HL",
    "LOG",
    "NFLOG",
    "SECMARK",
    "TCPMSS",
    "TCPOPTSTRIP",
    "TEE",
    "TOS",
    "TRACE",
    "TTL",
    "ULOG",
];

pub enum Target<'d> {
    Jump(&'d Chain),
    Goto(&'d Chain),
    Harmless,
    /// Anything else, which [`apply`] carries out.
    Extension,
}

/// `options` starts with the `-j` or `-g`.
pub fn classify<'d>(options: &[RuleOption], table: &'d Table) -> Target<'d> {
    let Some(first) = options.first() else { return Target::Harmless };
    match table.chain(first.value) {
        Some(chain) if ["-g", "--goto"].contains(&first.name) => Target::Goto(chain),
        Some(chain) => Target::Jump(chain),
        None if HARMLESS.contains(&first.value) => Target::Harmless,
        None => Target::Extension,
    }
}

/// `None` if the target or one of its options is not understood.
pub fn apply<'d>(options: &[RuleOption<'d>], branch: &mut Branch<'d>) -> Option<Effect<'d>> {
    let (name, options) = options.split_first()?;
    let value = |wanted: &str| options.iter().find(|option| option.name == wanted).map(|option| option.value);
    let packet = &mut branch.packet;
    Some(match name.value {
        "ACCEPT" => Effect::Accept,
        "DROP" => Effect::Drop,
        "RETURN" => Effect::Return,
        "REJECT" => Effect::Reject { with: value("--reject-with") },
        "MARK" => set_mark(packet, packet.mark.with(mark_change(options.first()?)?)),
        "CONNMARK" => connmark(options, packet)?,
        "DNAT" => dnat(packet, translated(packet.destination, value("--to-destination").or(value("--to"))?)),
        "REDIRECT" => {
            let port = value("--to-ports").or(value("--to-port")).map_or(packet.destination.port, |it| it.parse().ok());
            dnat(packet, End { ip: Ip::Unknown, port, address_type: Some(AddressType::Local) })
        }
        "SNAT" => snat(packet, translated(packet.source, value("--to-source").or(value("--to"))?)),
        "MASQUERADE" => snat(packet, End { ip: Ip::Unknown, port: None, address_type: Some(AddressType::Local) }),
        // Only the first of these that a packet meets counts.
        "CT" | "NOTRACK" if std::mem::replace(&mut branch.memory.has_met_ct_target, true) => Effect::None,
        "CT" if value("--notrack").is_none() => Effect::None,
        "CT" | "NOTRACK" => {
            packet.tracking = Tracking::Untracked;
            Effect::NoTrack
        }
        "SET" => {
            branch.memory.has_changed_sets = true;
            Effect::None
        }
        _ => return None,
    })
}

fn set_mark(packet: &mut Packet, to: MarkBits) -> Effect<'static> {
    Effect::Mark { from: std::mem::replace(&mut packet.mark, to), to }
}

fn mark_change(option: &RuleOption) -> Option<Masked> {
    let Masked { value, mask } = Masked::parse(option.value)?;
    Some(match option.name {
        "--set-xmark" => Masked { value, mask },
        "--set-mark" => Masked { value, mask: mask | value },
        "--or-mark" => Masked { value, mask: value },
        "--and-mark" => Masked { value: 0, mask: !value },
        "--xor-mark" => Masked { value, mask: 0 },
        _ => return None,
    })
}

fn connmark(options: &[RuleOption], packet: &mut Packet) -> Option<Effect<'static>> {
    let (command, masks) = options.split_first()?;
    let (mut packet_mask, mut connection_mask) = (u32::MAX, u32::MAX);
    for option in masks {
        let mask = number(option.value)?;
        match option.name {
            "--nfmask" => packet_mask = mask,
            "--ctmask" => connection_mask = mask,
            "--mask" => (packet_mask, connection_mask) = (mask, mask),
            _ => return None,
        }
    }
    let saved = match (&mut packet.tracking, command.name) {
        (Tracking::Tracked(connection), "--restore-mark") => connection.mark.only(connection_mask),
        (Tracking::Unknown, "--restore-mark") => MarkBits::UNKNOWN.only(connection_mask | packet_mask),
        (Tracking::Tracked(connection), name) => {
            connection.mark = match name {
                "--save-mark" => connection.mark.changed(connection_mask, packet.mark.only(packet_mask)),
                _ => connection.mark.with(mark_change(command)?),
            };
            return Some(Effect::None);
        }
        _ => return Some(Effect::None),
    };
    Some(set_mark(packet, packet.mark.changed(packet_mask, saved)))
}

/// `to` is `IP`, `IP:PORT` or `:PORT`. The kernel picks from a range, so that part is unknown.
fn translated(end: End, to: &str) -> End {
    if let Ok(address) = to.parse::<SocketAddr>() {
        return End::new(address.into(), None);
    }
    if let Ok(ip) = to.trim_matches(['[', ']']).parse::<IpAddr>() {
        return End { ip: Ip::Is(ip), port: end.port, address_type: None };
    }
    match to.rsplit_once(':') {
        Some(("", port)) => End { port: port.parse().ok(), ..end },
        Some((ip, _)) => {
            ip.trim_matches(['[', ']']).parse().map_or(End::UNKNOWN, |ip| End { ip: Ip::Is(ip), ..End::UNKNOWN })
        }
        None => End { port: end.port, ..End::UNKNOWN },
    }
}

pub fn dnat(packet: &mut Packet, to: End) -> Effect<'static> {
    if let Tracking::Tracked(connection) = &mut packet.tracking {
        connection.dnat = difference(packet.destination, to);
    }
    packet.destination = to;
    Effect::Dnat(to)
}

fn snat(packet: &mut Packet, to: End) -> Effect<'static> {
    // The kernel picks another port whenever this one is taken.
    let to = End { port: None, ..to };
    if let Tracking::Tracked(connection) = &mut packet.tracking {
        connection.snat = difference(packet.source, to);
    }
    packet.source = to;
    Effect::Snat(to)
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
