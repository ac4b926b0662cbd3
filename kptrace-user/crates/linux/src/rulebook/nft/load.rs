//! What an expression has put into a register, and how nft writes values of that kind.

use std::borrow::Cow;

use model::{net::Family, text};
use rules::{nft::quote, rule::Type};

#[derive(Clone, Debug, PartialEq)]
pub struct Load {
    /// In nft's words, such as `ip saddr`.
    pub name: Cow<'static, str>,
    pub kind: Type,
    pub length: usize,
    /// Whether it has been turned from the machine's byte order into the network's.
    pub is_swapped: bool,
    /// A mask and what is then XORed in.
    pub bitwise: Option<(Vec<u8>, Vec<u8>)>,
}

impl Load {
    pub fn new(name: impl Into<Cow<'static, str>>, kind: Type) -> Self {
        Self { name: name.into(), kind, length: length(kind).unwrap_or(4), is_swapped: false, bitwise: None }
    }

    /// Its mask, if nothing else has been done to it.
    pub fn mask(&self) -> Option<&[u8]> {
        self.bitwise.as_ref().filter(|(_, xor)| is_zero(xor)).map(|(mask, _)| mask.as_slice())
    }

    /// The length of its mask, if it is an address and the mask is a prefix.
    pub fn prefix_length(&self) -> Option<u32> {
        let mask = self.mask().filter(|_| matches!(self.kind, Type::Ipv4 | Type::Ipv6))?;
        let bits = u128::from_be_bytes(*[mask, &[0; 16]].concat().first_chunk()?);
        (bits.leading_ones() == bits.count_ones()).then(|| bits.count_ones())
    }

    pub fn number(&self, bytes: &[u8]) -> u128 {
        number(self.kind, bytes, self.is_swapped)
    }

    pub fn value(&self, bytes: &[u8]) -> String {
        value(self.kind, bytes, self.is_swapped)
    }

    /// With what has been done to it.
    pub fn text(&self) -> String {
        let Some((mask, xor)) = &self.bitwise else { return self.name.to_string() };
        let operand = |bytes| {
            Some(self.value(bytes)).map(|it| if it.contains(' ') { format!("({it})") } else { it }).unwrap_or_default()
        };
        match (mask.iter().zip(xor).all(|(mask, xor)| *mask == !xor), mask.iter().all(|byte| *byte == 0xff)) {
            _ if is_zero(xor) => format!("{} & {}", self.name, operand(mask)),
            (true, _) => format!("{} | {}", self.name, operand(xor)),
            (_, true) => format!("{} ^ {}", self.name, operand(xor)),
            _ => format!("{} & {} ^ {}", self.name, operand(mask), operand(xor)),
        }
    }
}

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| *byte == 0)
}

/// In bytes. `None` if the type does not tell.
pub fn length(kind: Type) -> Option<usize> {
    match kind {
        Type::Protocol | Type::Family | Type::TcpFlags | Type::PacketType | Type::CtDirection | Type::Boolean => {
            Some(1)
        }
        Type::Port | Type::EtherType => Some(2),
        Type::Ipv4
        | Type::Mark
        | Type::Integer
        | Type::DeviceIndex
        | Type::CtState
        | Type::CtStatus
        | Type::AddressType => Some(4),
        Type::Ipv6 | Type::DeviceName => Some(16),
        Type::Other => None,
    }
}

pub fn is_in_machine_order(kind: Type) -> bool {
    matches!(
        kind,
        Type::Mark
            | Type::Integer
            | Type::DeviceIndex
            | Type::CtState
            | Type::CtStatus
            | Type::AddressType
            | Type::Boolean
    )
}

fn number(kind: Type, bytes: &[u8], is_swapped: bool) -> u128 {
    let add = |number: u128, byte: &u8| number << 8 | u128::from(*byte);
    match is_in_machine_order(kind) && !is_swapped && cfg!(target_endian = "little") {
        true => bytes.iter().rev().fold(0, add),
        false => bytes.iter().fold(0, add),
    }
}

pub fn value(kind: Type, bytes: &[u8], is_swapped: bool) -> String {
    let number = number(kind, bytes, is_swapped);
    let ip = |family: Family| family.ip(&[bytes, &[0; 16]].concat()).map(|ip| ip.to_string()).unwrap_or_default();
    match kind {
        Type::Ipv4 => ip(Family::Ipv4),
        Type::Ipv6 => ip(Family::Ipv6),
        // Without its NUL, a name is compared only as far as it goes.
        Type::DeviceName if !bytes.contains(&0) => quote(&(text::from_c(bytes) + "*")),
        Type::DeviceName => quote(&text::from_c(bytes)).replace("*\"", "\\*\""),
        Type::DeviceIndex => quote(&device_name(number as u32).unwrap_or_else(|| number.to_string())),
        Type::Mark => format!("{number:#010x}"),
        Type::Port | Type::Integer => number.to_string(),
        Type::Other => format!("{number:#x}"),
        _ if kind.is_flags() => flags(kind, number, " | "),
        _ => kind.name(number).map_or_else(|| number.to_string(), Into::into),
    }
}

pub fn flags(kind: Type, bits: u128, joint: &str) -> String {
    let set = (0..32).map(|bit| 1 << bit).filter(|bit| bits & bit != 0);
    let names: Option<Vec<_>> = set.map(|bit| kind.name(bit)).collect();
    names.filter(|names| !names.is_empty()).map_or_else(|| format!("{bits:#x}"), |names| names.join(joint))
}

fn device_name(index: u32) -> Option<String> {
    let mut name = [0u8; libc::IF_NAMESIZE];
    // SAFETY: The buffer has the size that the call requires.
    let found = unsafe { libc::if_indextoname(index, name.as_mut_ptr().cast()) };
    (!found.is_null() || index == 0).then(|| text::from_c(&name).into())
}

pub fn meta(key: u32) -> Load {
    const OTHERS: [(u32, &str); 14] = [
        (0, "length"),
        (2, "priority"),
        (8, "iiftype"),
        (9, "oiftype"),
        (10, "skuid"),
        (11, "skgid"),
        (12, "nftrace"),
        (13, "rtclassid"),
        (14, "secmark"),
        (20, "cpu"),
        (21, "iifgroup"),
        (22, "oifgroup"),
        (23, "cgroup"),
        (25, "ipsec"),
    ];
    match key {
        1 => Load::new("meta protocol", Type::EtherType),
        3 => Load::new("meta mark", Type::Mark),
        4 => Load::new("iif", Type::DeviceIndex),
        5 => Load::new("oif", Type::DeviceIndex),
        6 => Load::new("iifname", Type::DeviceName),
        7 => Load::new("oifname", Type::DeviceName),
        15 => Load::new("meta nfproto", Type::Family),
        16 => Load::new("meta l4proto", Type::Protocol),
        17 => Load::new("meta ibrname", Type::DeviceName),
        18 => Load::new("meta obrname", Type::DeviceName),
        19 => Load::new("meta pkttype", Type::PacketType),
        24 => Load::new("meta random", Type::Integer),
        _ => other("meta", &OTHERS, key),
    }
}

/// `direction` is 0 for the original one.
pub fn conntrack(key: u32, direction: Option<u8>, family: Option<Family>) -> Load {
    const OTHERS: [(u32, &str); 6] =
        [(4, "secmark"), (5, "expiration"), (6, "helper"), (13, "label"), (17, "zone"), (18, "event")];
    let of = |name: &str, kind| {
        Load::new(format!("ct {} {name}", if direction == Some(0) { "original" } else { "reply" }), kind)
    };
    match (key, family) {
        (0, _) => Load::new("ct state", Type::CtState),
        (1, _) => Load::new("ct direction", Type::CtDirection),
        (2, _) => Load::new("ct status", Type::CtStatus),
        (3, _) => Load::new("ct mark", Type::Mark),
        (7, _) => Load::new("meta nfproto", Type::Family),
        (10, _) => Load::new("ct protocol", Type::Protocol),
        (11, _) => of("proto-src", Type::Port),
        (12, _) => of("proto-dst", Type::Port),
        (19, _) | (8, Some(Family::Ipv4)) => of("ip saddr", Type::Ipv4),
        (20, _) | (9, Some(Family::Ipv4)) => of("ip daddr", Type::Ipv4),
        (21, _) | (8, Some(Family::Ipv6)) => of("ip6 saddr", Type::Ipv6),
        (22, _) | (9, Some(Family::Ipv6)) => of("ip6 daddr", Type::Ipv6),
        _ => other("ct", &OTHERS, key),
    }
}

fn other(expression: &str, names: &[(u32, &str)], key: u32) -> Load {
    let name = names.iter().find(|(number, _)| *number == key).map_or(format!("key-{key}"), |(_, name)| (*name).into());
    Load::new(format!("{expression} {name}"), Type::Other)
}

pub fn fib(result: u32, flags: u32) -> Load {
    const NFTA_FIB_F_PRESENT: u32 = 32;
    let selectors =
        ["saddr", "daddr", "mark", "iif", "oif"].into_iter().enumerate().filter(|(bit, _)| flags >> bit & 1 == 1);
    let selectors = selectors.map(|(_, name)| name).collect::<Vec<_>>().join(" . ");
    match result {
        3 => Load::new(format!("fib {selectors} type"), Type::AddressType),
        _ if flags & NFTA_FIB_F_PRESENT != 0 => Load::new(format!("fib {selectors} oif"), Type::Boolean),
        1 => Load::new(format!("fib {selectors} oif"), Type::Integer),
        _ => Load::new(format!("fib {selectors} oifname"), Type::Other),
    }
}

/// What a rule's earlier comparisons have shown of the packet.
#[derive(Clone, Copy, Default)]
pub struct Headers {
    pub family: Option<Family>,
    pub protocol: Option<u8>,
}

impl Headers {
    /// The field that starts at a place of the packet.
    pub fn field(self, base: u32, offset: usize) -> Option<Load> {
        let transport = self.protocol.and_then(|number| Type::Protocol.name(number.into()));
        let ports = transport.filter(|name| ["tcp", "udp", "sctp", "udplite", "dccp"].contains(name)).unwrap_or("th");
        let sized = |name, length| Load { length, ..Load::new(name, Type::Other) };
        Some(match (base, offset, self.family) {
            (0, 12, _) => Load::new("ether type", Type::EtherType),
            (1, 6, Some(Family::Ipv4)) => sized("ip frag-off", 2),
            (1, 1, Some(Family::Ipv4)) => sized("ip dscp", 1),
            (1, 8, Some(Family::Ipv4)) => sized("ip ttl", 1),
            (1, 9, Some(Family::Ipv4)) => Load::new("ip protocol", Type::Protocol),
            (1, 12, Some(Family::Ipv4)) => Load::new("ip saddr", Type::Ipv4),
            (1, 16, Some(Family::Ipv4)) => Load::new("ip daddr", Type::Ipv4),
            (1, 6, Some(Family::Ipv6)) => Load::new("ip6 nexthdr", Type::Protocol),
            (1, 7, Some(Family::Ipv6)) => sized("ip6 hoplimit", 1),
            (1, 8, Some(Family::Ipv6)) => Load::new("ip6 saddr", Type::Ipv6),
            (1, 24, Some(Family::Ipv6)) => Load::new("ip6 daddr", Type::Ipv6),
            (2, 0, _) if transport == Some("icmp") => sized("icmp type", 1),
            (2, 0, _) if transport == Some("ipv6-icmp") => sized("icmpv6 type", 1),
            (2, 0, _) => Load::new(format!("{ports} sport"), Type::Port),
            (2, 2, _) => Load::new(format!("{ports} dport"), Type::Port),
            (2, 13, _) if transport == Some("tcp") => Load::new("tcp flags", Type::TcpFlags),
            _ => return None,
        })
    }
}

/// Bytes that are no known field.
pub fn raw(base: u32, offset: usize, length: usize) -> Load {
    let base = ["ll", "nh", "th"].get(base as usize).unwrap_or(&"ih");
    Load { length, ..Load::new(format!("@{base},{},{}", offset * 8, length * 8), Type::Other) }
}
