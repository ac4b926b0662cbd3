//! The ports that others than kube-proxy translate: hostPorts, Docker's published ports and the like.

use std::{collections::HashSet, io, ops::RangeInclusive};

use ipnet::IpNet;
use model::{
    facts::rules::{Action, Backend, ChainId, Rule},
    net::{Address, Family, Hook},
};

use super::Rulebook;

/// The kernel allows nftables no deeper jumps, and nothing else comes near.
const MAX_DEPTH: usize = 16;

/// The protocols that a Service's port may have, numbered as in an IP header.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::AsRefStr, strum::Display, strum::EnumString,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Protocol {
    pub fn from_number(number: u8) -> Option<Self> {
        [Self::Tcp, Self::Udp, Self::Sctp].into_iter().find(|protocol| *protocol as u8 == number)
    }
}

/// A DNAT rule that PREROUTING leads to. It may have further conditions, which are not kept.
#[derive(Clone, Debug, PartialEq)]
pub struct Published {
    pub protocol: Protocol,
    pub ports: RangeInclusive<u16>,
    pub destination: Option<IpNet>,
    /// `None` unless it is one fixed address and port.
    pub target: Option<Address>,
    pub chain: ChainId,
    pub position: usize,
    /// Whether its table jumps to kube-proxy's rules first.
    pub is_after_proxy: bool,
}

/// A walk through one base chain and all that it jumps to.
#[derive(Default)]
struct Walk {
    found: Vec<Published>,
    /// Chains that lead to no translation, however they are reached.
    barren: HashSet<ChainId>,
    is_after_proxy: bool,
}

impl Rulebook {
    pub fn published(&mut self, family: Family) -> io::Result<Vec<Published>> {
        let mut found = Vec::new();
        for (id, hook) in self.base_chains(family)? {
            let may_translate = match id.table.backend {
                Backend::Nftables => id.table.name != "kube-proxy",
                _ => id.table.name == "nat",
            };
            if hook == Hook::Prerouting && may_translate {
                let mut walk = Walk::default();
                self.walk(&id, &Rule::default(), 0, &mut walk)?;
                found.extend(walk.found);
            }
        }
        Ok(found)
    }

    /// `jump` has what the jumps on the way here asked of a packet. Returns whether a DNAT rule was met.
    fn walk(&mut self, id: &ChainId, jump: &Rule, depth: usize, walk: &mut Walk) -> io::Result<bool> {
        if depth > MAX_DEPTH || walk.barren.contains(id) {
            return Ok(false);
        }
        let mut translates = false;
        for (position, rule) in (1..).zip(self.chain(id)?.iter().flat_map(|chain| &chain.rules)) {
            let asked = Rule {
                protocol: rule.protocol.or(jump.protocol),
                destination: rule.destination.or(jump.destination),
                ports: if rule.ports.is_empty() { &jump.ports } else { &rule.ports }.clone(),
                ..Rule::default()
            };
            match &rule.action {
                Action::Jump(chain) if chain == "KUBE-SERVICES" => walk.is_after_proxy = true,
                Action::Jump(chain) => translates |= self.walk(&id.table.chain(chain), &asked, depth + 1, walk)?,
                Action::Dnat(target) => {
                    translates = true;
                    let Some(protocol) = asked.protocol.and_then(Protocol::from_number) else { continue };
                    walk.found.extend(asked.ports.into_iter().map(|ports| Published {
                        protocol,
                        ports,
                        destination: asked.destination,
                        target: *target,
                        chain: id.clone(),
                        position,
                        is_after_proxy: walk.is_after_proxy,
                    }));
                }
                _ => {}
            }
        }
        if !translates {
            walk.barren.insert(id.clone());
        }
        Ok(translates)
    }
}
