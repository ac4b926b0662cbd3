//! Facts about firewall and NAT rules, whichever backend holds them.

use std::{fmt, net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use smol_str::SmolStr;

use super::ObjectName;
use crate::{
    net::Protocol,
    net::{Address, Family, Hook},
    time::Moment,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Backend {
    Nftables,
    IptablesNft,
    IptablesLegacy,
}

impl Backend {
    /// The program that is sure to use this backend.
    pub fn program(self, family: Family) -> String {
        let iptables = if family == Family::Ipv4 { "iptables" } else { "ip6tables" };
        match self {
            Self::Nftables => "nft".into(),
            Self::IptablesNft => format!("{iptables}-nft"),
            Self::IptablesLegacy => format!("{iptables}-legacy"),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nftables => "nftables",
            Self::IptablesNft => "iptables-nft",
            Self::IptablesLegacy => "iptables-legacy",
        })
    }
}

/// An nftables family, numbered as the kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TableFamily {
    Inet = 1,
    Ip = 2,
    Netdev = 5,
    Bridge = 7,
    Ip6 = 10,
}

impl TableFamily {
    pub const ALL: [Self; 5] = [Self::Ip, Self::Ip6, Self::Inet, Self::Netdev, Self::Bridge];

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|family| *family as u8 == number)
    }

    pub fn ip_family(self) -> Option<Family> {
        Family::BOTH.into_iter().find(|family| Self::from(*family) == self)
    }
}

impl From<Family> for TableFamily {
    fn from(family: Family) -> Self {
        match family {
            Family::Ipv4 => Self::Ip,
            Family::Ipv6 => Self::Ip6,
        }
    }
}

impl fmt::Display for TableFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Inet => "inet",
            Self::Ip => "ip",
            Self::Netdev => "netdev",
            Self::Bridge => "bridge",
            Self::Ip6 => "ip6",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TableId {
    pub backend: Backend,
    pub family: TableFamily,
    pub name: SmolStr,
}

impl TableId {
    pub const IPTABLES_NAMES: [&str; 5] = ["filter", "nat", "mangle", "raw", "security"];

    pub fn new(backend: Backend, family: Family, name: &str) -> Self {
        Self { backend, family: family.into(), name: name.into() }
    }

    /// The kernel does not record which tool made a table. It is iptables' if both it and its
    /// base chain have iptables' names.
    pub fn in_kernel(family: TableFamily, name: &str, base_chain: &str) -> Self {
        let is_iptables = family.ip_family().is_some()
            && Self::IPTABLES_NAMES.contains(&name)
            && Hook::ALL.iter().any(|hook| hook.name() == base_chain);
        let backend = if is_iptables { Backend::IptablesNft } else { Backend::Nftables };
        Self { backend, family, name: name.into() }
    }

    pub fn chain(&self, name: &str) -> ChainId {
        ChainId { table: self.clone(), name: name.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ChainId {
    pub table: TableId,
    pub name: SmolStr,
}

impl fmt::Display for ChainId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.table.backend, self.table.name, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RuleId {
    pub chain: ChainId,
    /// `None` for the chain's policy, which comes after its last rule.
    pub handle: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chain {
    /// Whether it is a base chain whose policy is to drop.
    pub drops_by_policy: bool,
    pub rules: Vec<Rule>,
}

impl Chain {
    /// The index of the first rule that jumps to `target`.
    pub fn jump_to(&self, target: &str) -> Option<usize> {
        self.rules.iter().position(|rule| rule.target() == Some(target))
    }
}

/// The parts of a rule that say what it is for. Its other matches are not kept, so this never
/// tells whether a packet matches it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    /// Legacy rules have none.
    pub handle: Option<u64>,
    pub comment: Option<String>,
    pub protocol: Option<u8>,
    pub destination: Option<IpNet>,
    /// As in `! -d 127.0.0.0/8`.
    pub excluded_destination: Option<IpNet>,
    pub ports: Vec<RangeInclusive<u16>>,
    pub action: Action,
    /// The map in which it looks up its verdict.
    pub verdict_map: Option<SmolStr>,
    /// Whether it is known to have no match at all.
    pub is_unconditional: bool,
}

impl Rule {
    pub fn target(&self) -> Option<&str> {
        match &self.action {
            Action::Jump(target) => Some(target),
            _ => None,
        }
    }

    /// The destination ports that it names, if it can apply to that protocol.
    pub fn ports_of(&self, wanted: Protocol) -> &[RangeInclusive<u16>] {
        if self.protocol.is_none_or(|protocol| protocol == wanted as u8) { &self.ports } else { &[] }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Action {
    Accept,
    Drop,
    Reject,
    Return,
    /// Or a goto.
    Jump(SmolStr),
    /// With its target, if that is one fixed address and port.
    Dnat(Option<Address>),
    Snat,
    NoTrack,
    /// It changes the packet's mark, and does nothing else.
    SetMark,
    /// It hands the packet to a program, a socket or another device.
    Divert,
    #[default]
    Other,
}

/// A rule with those around it.
#[derive(Clone, Debug, PartialEq)]
pub struct Excerpt {
    pub chain: ChainId,
    /// Counted from 1. The policy's is one past the last rule's.
    pub position: usize,
    /// By position.
    pub rules: Vec<(usize, Rule)>,
    /// From when it is known to have been so, where the kernel tells of changes.
    pub since: Option<Moment>,
}

impl Excerpt {
    const NEIGHBOURS: usize = 3;

    /// The rules of a chain that an excerpt shows, by position.
    pub fn around<T>(rules: &[T], index: usize) -> impl Iterator<Item = (usize, &T)> {
        (1..).zip(rules).take(index + Self::NEIGHBOURS + 1).skip(index.saturating_sub(Self::NEIGHBOURS))
    }

    /// `None` for the policy.
    pub fn rule(&self) -> Option<&Rule> {
        self.rules.iter().find(|(position, _)| *position == self.position).map(|(_, rule)| rule)
    }
}

/// kube-proxy's rules of one family in one backend.
#[derive(Clone, Debug, PartialEq)]
pub struct ProxyRules {
    pub backend: Backend,
    /// The hooks whose nat chain leads to the Service rules.
    pub hooked: Vec<Hook>,
    /// Where NodePorts are served: every local address if `None`, nowhere if empty.
    pub node_port_addresses: Option<Vec<IpNet>>,
    /// Where they are not served all the same, as on loopback under `--iptables-localhost-nodeports=false`.
    pub excluded_addresses: Option<IpNet>,
    pub entries: Vec<ProxyEntry>,
}

/// What the rules do for one port of a Service.
#[derive(Clone, Debug, PartialEq)]
pub struct ProxyEntry {
    pub service: ObjectName,
    pub port_name: Option<SmolStr>,
    /// `None` for a NodePort.
    pub ip: Option<IpAddr>,
    pub port: u16,
    pub treatment: Treatment,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Treatment {
    Translate,
    NoEndpoints,
    NoLocalEndpoints,
}
