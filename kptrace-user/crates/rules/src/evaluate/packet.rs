//! A packet as rules see it, any property of which may be unknown.

use std::net::IpAddr;

use model::{
    facts::hook_query::Kind,
    net::{Address, Family},
};
use smol_str::SmolStr;

use super::{Connection, MarkBits, Tracking, Truth};
use crate::rule::Pattern;

/// It is unicast, is no fragment, and has no IPv6 extension headers.
#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub family: Family,
    pub kind: Kind,
    pub source: End,
    pub destination: End,
    pub input: Device,
    pub output: Device,
    /// The bridge ports that it came in by and will leave by. Absent unless br_netfilter handles it.
    pub bridge_input: Device,
    pub bridge_output: Device,
    pub mark: MarkBits,
    /// What conntrack makes of it, even on a hook where conntrack is yet to see it.
    pub tracking: Tracking,
    /// Whether IPVS has translated it.
    pub is_from_ipvs: Truth,
    /// Whether the route to its source leads out of its input device.
    pub has_reverse_path: Truth,
}

impl Packet {
    /// With nothing else known about it.
    pub fn new(family: Family, kind: Kind, source: End, destination: End) -> Self {
        Self {
            family,
            kind,
            source,
            destination,
            input: Device::UNKNOWN,
            output: Device::UNKNOWN,
            bridge_input: Device::UNKNOWN,
            bridge_output: Device::UNKNOWN,
            mark: MarkBits::UNKNOWN,
            tracking: Tracking::Unknown,
            is_from_ipvs: Truth::Undecided,
            has_reverse_path: Truth::Undecided,
        }
    }

    /// The first packet of a connection, as it arrives by a device that is not in a bridge.
    pub fn arriving(family: Family, kind: Kind, source: End, destination: End, input: Device) -> Self {
        Self {
            input,
            output: Device::Absent,
            bridge_input: Device::Absent,
            bridge_output: Device::Absent,
            mark: MarkBits::ZERO,
            tracking: Tracking::Tracked(Connection::first(source, destination)),
            is_from_ipvs: Truth::No,
            ..Self::new(family, kind, source, destination)
        }
    }
}

/// A packet's source or destination.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct End {
    pub ip: Ip,
    pub port: Option<u16>,
    pub address_type: Option<AddressType>,
}

impl End {
    pub const UNKNOWN: Self = Self { ip: Ip::Unknown, port: None, address_type: None };

    pub fn new(address: Address, address_type: Option<AddressType>) -> Self {
        Self { ip: Ip::Is(address.ip), port: Some(address.port), address_type }
    }

    pub fn address(self) -> Option<Address> {
        Some(Address { ip: self.ip.exact()?, port: self.port? })
    }
}

impl std::fmt::Display for End {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let some =
            if self.address_type == Some(AddressType::Local) { "an address of the node" } else { "some address" };
        match (self.ip.exact(), self.port) {
            (Some(ip), Some(port)) => Address { ip, port }.fmt(f),
            (Some(ip), None) => ip.fmt(f),
            (None, Some(port)) => write!(f, "port {port} of {some}"),
            (None, None) => f.write_str(some),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ip {
    Is(IpAddr),
    /// Some address that other hosts can reach: not loopback, link-local, multicast or broadcast.
    Routable,
    Unknown,
}

impl Ip {
    pub fn exact(self) -> Option<IpAddr> {
        match self {
            Self::Is(ip) => Some(ip),
            _ => None,
        }
    }
}

/// Handshakes have no broadcast or multicast addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressType {
    /// One of the node's own.
    Local,
    Remote,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Device {
    Named(SmolStr),
    /// As the output device is before routing.
    Absent,
    /// Its name starts with none of `unlike`.
    Unknown {
        unlike: &'static [&'static str],
        may_be_absent: bool,
    },
}

impl Device {
    pub const UNKNOWN: Self = Self::Unknown { unlike: &[], may_be_absent: true };
    pub const SOME: Self = Self::unlike(&[]);

    pub const fn unlike(starts: &'static [&'static str]) -> Self {
        Self::Unknown { unlike: starts, may_be_absent: false }
    }

    /// An absent device has the empty name.
    pub(super) fn fits(&self, pattern: &Pattern) -> Truth {
        let (wanted, is_whole) = match pattern {
            Pattern::Name(name) => (name, true),
            Pattern::NameStart(start) => (start, false),
            Pattern::Range(..) | Pattern::Unknown => return Truth::Undecided,
        };
        match self {
            _ if wanted.is_empty() => {
                if is_whole {
                    !self.is_present()
                } else {
                    Truth::Yes
                }
            }
            Self::Named(name) => if is_whole { name == wanted } else { name.starts_with(wanted.as_str()) }.into(),
            Self::Absent => Truth::No,
            Self::Unknown { unlike, .. } if unlike.iter().any(|start| wanted.starts_with(start)) => Truth::No,
            Self::Unknown { .. } => Truth::Undecided,
        }
    }

    pub(super) fn is_present(&self) -> Truth {
        match self {
            Self::Named(_) | Self::Unknown { may_be_absent: false, .. } => Truth::Yes,
            Self::Absent => Truth::No,
            Self::Unknown { .. } => Truth::Undecided,
        }
    }
}
