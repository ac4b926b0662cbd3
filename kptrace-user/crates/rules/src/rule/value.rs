//! The values that rules compare fields with, and their names.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use smol_str::SmolStr;

#[derive(Clone, Debug, PartialEq)]
pub enum Pattern {
    /// With both of its ends.
    Range(u128, u128),
    Name(SmolStr),
    NameStart(SmolStr),
    Unknown,
}

impl Pattern {
    pub fn exact(&self) -> Option<u128> {
        if let Self::Range(first, last) = self { (first == last).then_some(*first) } else { None }
    }

    pub fn network(&self) -> Option<IpNet> {
        let Self::Range(first, last) = *self else { return None };
        let ip = from_number(first);
        let length = (if ip.is_ipv4() { 32 } else { 128u8 }).checked_sub((first ^ last).count_ones() as u8)?;
        IpNet::new(ip, length).ok().filter(|network| Self::from(*network) == *self)
    }
}

impl From<u128> for Pattern {
    fn from(number: u128) -> Self {
        Self::Range(number, number)
    }
}

impl From<IpNet> for Pattern {
    fn from(network: IpNet) -> Self {
        Self::Range(to_number(network.network()), to_number(network.broadcast()))
    }
}

/// Both families share one range of numbers, in which IPv4 is mapped.
pub fn to_number(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

pub fn from_number(number: u128) -> IpAddr {
    Ipv6Addr::from_bits(number).to_canonical()
}

/// In any base that C's `strtoul` reads.
pub fn integer(text: &str) -> Option<u128> {
    match text.strip_prefix("0x") {
        Some(digits) => u128::from_str_radix(digits, 16),
        None => u128::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }),
    }
    .ok()
}

/// The bits of `ct state` and `ct status`.
pub mod ct {
    pub const INVALID: u128 = 1;
    pub const ESTABLISHED: u128 = 2;
    pub const RELATED: u128 = 4;
    pub const NEW: u128 = 8;
    pub const UNTRACKED: u128 = 64;

    pub const EXPECTED: u128 = 1;
    pub const SNAT: u128 = 16;
    pub const DNAT: u128 = 32;
}

/// How a field's values are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    Ipv4,
    Ipv6,
    Port,
    Protocol,
    Family,
    EtherType,
    TcpFlags,
    PacketType,
    Mark,
    Integer,
    DeviceName,
    /// It is written as the device's name too.
    DeviceIndex,
    CtState,
    CtStatus,
    CtDirection,
    AddressType,
    Boolean,
    Other,
}

impl Type {
    /// Of two names for a number, nft prints the first.
    pub fn symbols(self) -> &'static [(&'static str, u128)] {
        match self {
            Self::Protocol => &PROTOCOLS,
            Self::Port => &[("ssh", 22), ("smtp", 25), ("domain", 53), ("http", 80), ("bgp", 179), ("https", 443)],
            Self::Family => &[("ipv4", 2), ("ipv6", 10)],
            Self::EtherType => &[
                ("ip", 0x800),
                ("arp", 0x806),
                ("8021q", 0x8100),
                ("ip6", 0x86dd),
                ("8021ad", 0x88a8),
                ("vlan", 0x8100),
            ],
            Self::TcpFlags => {
                &[("fin", 1), ("syn", 2), ("rst", 4), ("psh", 8), ("ack", 16), ("urg", 32), ("ecn", 64), ("cwr", 128)]
            }
            Self::PacketType => &[("host", 0), ("broadcast", 1), ("multicast", 2), ("other", 3), ("unicast", 0)],
            Self::CtState => &[
                ("invalid", ct::INVALID),
                ("established", ct::ESTABLISHED),
                ("related", ct::RELATED),
                ("new", ct::NEW),
                ("untracked", ct::UNTRACKED),
            ],
            Self::CtStatus => &[
                ("expected", ct::EXPECTED),
                ("seen-reply", 2),
                ("assured", 4),
                ("confirmed", 8),
                ("snat", ct::SNAT),
                ("dnat", ct::DNAT),
                ("dying", 512),
            ],
            Self::CtDirection => &[("original", 0), ("reply", 1)],
            Self::AddressType => &[
                ("unspec", 0),
                ("unicast", 1),
                ("local", 2),
                ("broadcast", 3),
                ("anycast", 4),
                ("multicast", 5),
                ("blackhole", 6),
                ("unreachable", 7),
                ("prohibit", 8),
            ],
            Self::Boolean => &[("missing", 0), ("exists", 1), ("false", 0), ("true", 1)],
            _ => &[],
        }
    }

    /// Whether its values are bits, of which a packet may have several.
    pub fn is_flags(self) -> bool {
        matches!(self, Self::TcpFlags | Self::CtState | Self::CtStatus)
    }

    pub fn is_device(self) -> bool {
        matches!(self, Self::DeviceName | Self::DeviceIndex)
    }

    /// One value, by its name or its digits.
    pub fn number(self, text: &str) -> Option<u128> {
        match self {
            Self::Ipv4 | Self::Ipv6 => text.parse().ok().map(to_number),
            Self::Other | Self::DeviceName | Self::DeviceIndex => None,
            _ => integer(text)
                .or_else(|| self.symbols().iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|it| it.1)),
        }
    }

    pub fn name(self, number: u128) -> Option<&'static str> {
        self.symbols().iter().find(|(_, value)| *value == number).map(|(name, _)| *name)
    }
}

const PROTOCOLS: [(&str, u128); 21] = [
    ("tcp", 6),
    ("udp", 17),
    ("icmp", 1),
    ("igmp", 2),
    ("ipencap", 4),
    ("ipv4", 4),
    ("dccp", 33),
    ("ipv6", 41),
    ("gre", 47),
    ("esp", 50),
    ("ah", 51),
    ("ipv6-icmp", 58),
    ("icmpv6", 58),
    ("ospf", 89),
    ("ipip", 94),
    ("pim", 103),
    ("comp", 108),
    ("ipcomp", 108),
    ("vrrp", 112),
    ("sctp", 132),
    ("udplite", 136),
];
