//! The ports that others than kube-proxy translate: hostPorts, Docker's published ports and the like.

use std::{collections::HashSet, io, ops::RangeInclusive};

use ipnet::IpNet;
use model::{
    facts::rules::{Action, ChainId, Rule},
    net::{Address, Family, Hook, Protocol},
};
use rules::{Ruleset, Site, owner::kube_proxy};

use super::{Rulebook, Tables};

/// The kernel allows nftables no deeper jumps, and nothing else comes near.
const MAX_DEPTH: usize = 16;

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
        self.read(family, Tables::All, |rules| {
            let mut found = Vec::new();
            for table in rules.tables_for(family).filter(|table| table.name != kube_proxy::TABLE) {
                for base in
                    table.base_chains.iter().filter(|base| base.is_nat && base.site == Site::Hook(Hook::Prerouting))
                {
                    let mut walk = Walk::default();
                    walk.chain(rules, &table.id(family, &base.name).chain(&base.name), &Rule::default(), 0);
                    found.extend(walk.found);
                }
            }
            found
        })
    }
}

impl Walk {
    /// `jump` has what the jumps on the way here asked of a packet. Returns whether a DNAT rule was met.
    fn chain(&mut self, rules: &Ruleset, id: &ChainId, jump: &Rule, depth: usize) -> bool {
        if depth > MAX_DEPTH || self.barren.contains(id) {
            return false;
        }
        let mut translates = false;
        for (position, rule) in
            (1..).zip(rules.chain(id).iter().flat_map(|chain| &chain.rules).map(|rule| rule.summary()))
        {
            let asked = Rule {
                protocol: rule.protocol.or(jump.protocol),
                destination: rule.destination.or(jump.destination),
                ports: if rule.ports.is_empty() { &jump.ports } else { &rule.ports }.clone(),
                ..Rule::default()
            };
            match &rule.action {
                Action::Jump(chain) if chain == kube_proxy::SERVICES => self.is_after_proxy = true,
                Action::Jump(chain) => translates |= self.chain(rules, &id.table.chain(chain), &asked, depth + 1),
                Action::Dnat(target) => {
                    translates = true;
                    let Some(protocol) = asked.protocol.and_then(Protocol::from_number) else { continue };
                    self.found.extend(asked.ports.into_iter().map(|ports| Published {
                        protocol,
                        ports,
                        destination: asked.destination,
                        target: *target,
                        chain: id.clone(),
                        position,
                        is_after_proxy: self.is_after_proxy,
                    }));
                }
                _ => {}
            }
        }
        if !translates {
            self.barren.insert(id.clone());
        }
        translates
    }
}
