//! The ipsets that `ipset save` prints.

use std::{collections::HashMap, ops::RangeInclusive};

use elsa::sync::FrozenMap;
use ipnet::IpNet;
use smol_str::SmolStr;

use crate::iptables::options::{Words, network, port_range, protocol};

/// Gives what `ipset save` prints of one set.
pub type Fetch = Box<dyn Fn(&str) -> Option<String> + Send + Sync>;

#[derive(Default)]
pub struct Sets {
    saved: HashMap<SmolStr, Set>,
    fetch: Option<Fetch>,
    fetched: FrozenMap<SmolStr, Box<Option<Set>>>,
}

#[derive(Debug, PartialEq)]
pub enum Set {
    Members {
        dimensions: Vec<Dimension>,
        /// The prefix length that a set made with `netmask` gives to every address.
        netmask: Option<u8>,
        members: Vec<Member>,
    },
    /// `list:set`, with the names of its sets.
    List(Vec<SmolStr>),
    /// Of a type, or with a member, that is not understood.
    Opaque,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dimension {
    Address,
    Port,
}

#[derive(Debug, PartialEq)]
pub struct Member {
    /// One for each dimension.
    pub parts: Box<[Part]>,
    /// `nomatch`: a hole in a wider member.
    pub is_exception: bool,
}

#[derive(Debug, PartialEq)]
pub enum Part {
    Network(IpNet),
    /// A `bitmap:port` has no protocol.
    Ports(Option<u8>, RangeInclusive<u16>),
}

impl Sets {
    /// Each set is fetched when it is first needed.
    pub fn fetched_by(fetch: Fetch) -> Self {
        Self { fetch: Some(fetch), ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.saved.is_empty()
    }

    pub fn has_fetched_any(&self) -> bool {
        !self.fetched.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&Set> {
        let Some(fetch) = &self.fetch else { return self.saved.get(name) };
        let read = || {
            let mut sets = Self::default();
            fetch(name)?.lines().for_each(|line| _ = sets.read(line));
            sets.saved.into_values().next()
        };
        self.fetched.get(name).unwrap_or_else(|| self.fetched.insert(name.into(), read().into())).as_ref()
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.saved.extend(other.saved);
    }

    /// Takes in a `create` or `add` line. False if it is not one of ipset's after all.
    pub(crate) fn read(&mut self, line: &str) -> bool {
        let words: Vec<&str> = Words::new(line).collect();
        match words[..] {
            ["create", name, kind, ref options @ ..] if kind.contains(':') => {
                self.saved.insert(name.into(), Set::new(kind, options).unwrap_or(Set::Opaque));
            }
            ["add", name, member, ref options @ ..] => {
                let Some(set) = self.saved.get_mut(name) else { return false };
                if set.add(member, options).is_none() {
                    *set = Set::Opaque;
                }
            }
            _ => return false,
        }
        true
    }
}

impl Set {
    fn new(kind: &str, options: &[&str]) -> Option<Self> {
        if kind == "list:set" {
            return Some(Self::List(Vec::new()));
        }
        let dimensions = kind.split_once(':')?.1.split(',').map(|dimension| match dimension {
            "ip" | "net" => Some(Dimension::Address),
            "port" => Some(Dimension::Port),
            _ => None,
        });
        let netmask = match options.iter().position(|option| ["netmask", "bitmask"].contains(option)) {
            Some(at) => Some(options.get(at + 1)?.parse().ok()?),
            None => None,
        };
        Some(Self::Members { dimensions: dimensions.collect::<Option<_>>()?, netmask, members: Vec::new() })
    }

    fn add(&mut self, member: &str, options: &[&str]) -> Option<()> {
        match self {
            Self::Members { dimensions, netmask, members } => {
                let mut texts = member.split(',');
                let parts = dimensions.iter().map(|dimension| Part::new(*dimension, texts.next()?, *netmask));
                members
                    .push(Member { parts: parts.collect::<Option<_>>()?, is_exception: options.contains(&"nomatch") });
            }
            Self::List(names) => names.push(member.into()),
            Self::Opaque => {}
        }
        Some(())
    }
}

impl Part {
    fn new(dimension: Dimension, text: &str, netmask: Option<u8>) -> Option<Self> {
        Some(match (dimension, text.split_once(':')) {
            (Dimension::Address, _) => {
                let network = network(text)?;
                Self::Network(IpNet::new(network.addr(), netmask.unwrap_or(network.prefix_len())).ok()?)
            }
            (Dimension::Port, Some((name, port))) => Self::Ports(Some(protocol(name)?), port_range(port)?),
            (Dimension::Port, None) => Self::Ports(None, port_range(text)?),
        })
    }
}
