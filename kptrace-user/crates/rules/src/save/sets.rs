//! The ipsets that `ipset save` prints.

use std::{collections::HashMap, ops::RangeInclusive};

use ipnet::IpNet;
use smol_str::SmolStr;

use super::options::{Words, network, port_range, protocol};

#[derive(Debug, Default)]
pub struct Sets(HashMap<SmolStr, Set>);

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
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&Set> {
        self.0.get(name)
    }

    /// Takes in a `create` or `add` line. False if it is not one of ipset's after all.
    pub(super) fn read(&mut self, line: &str) -> bool {
        let words: Vec<&str> = Words::new(line).collect();
        match words[..] {
            ["create", name, kind, ref options @ ..] if kind.contains(':') => {
                self.0.insert(name.into(), Set::new(kind, options).unwrap_or(Set::Opaque));
            }
            ["add", name, member, ref options @ ..] => {
                let Some(set) = self.0.get_mut(name) else { return false };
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
