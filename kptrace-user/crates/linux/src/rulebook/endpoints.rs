//! Finds where kube-proxy's nftables rules send an outside client's SYN for each NodePort.

use std::{collections::HashMap, io};

use model::{
    facts::rules::{Action, Backend, Rule, TableId},
    net::{Address, Family},
};
use smol_str::SmolStr;

use super::{Rulebook, kube_proxy::map_entry};

/// From the external chain to the Service's, and on to an endpoint's.
const MAX_HOPS: usize = 4;

impl Rulebook {
    /// By port. An endpoint is `None` if its rule does not name one fixed address.
    pub fn node_port_endpoints(&mut self, family: Family) -> io::Result<HashMap<u16, Vec<Option<Address>>>> {
        let table = TableId::new(Backend::Nftables, family, "kube-proxy");
        let mut endpoints = HashMap::new();
        let Some(elements) = self.nft.elements(&table, "service-nodeports")? else { return Ok(endpoints) };
        // A chain's earlier rules are for pods, the node itself and session affinity. Its last is for everyone else.
        let last_rules: HashMap<SmolStr, Rule> =
            self.nft.rules(&table, None, |chain, rule| Some((chain.into(), rule)))?.into_iter().collect();
        for element in elements {
            let Some(entry) = map_entry(&element, family) else { continue };
            let mut actions = vec![element.action];
            for _ in 0..MAX_HOPS {
                for action in std::mem::take(&mut actions) {
                    match &action {
                        Action::Jump(chain) if last_rules.contains_key(chain) => {
                            actions.extend(self.actions(&table.chain(chain), &last_rules[chain])?);
                        }
                        _ => actions.push(action),
                    }
                }
            }
            let target = |action| if let Action::Dnat(target) = action { target } else { None };
            endpoints.insert(entry.port, actions.into_iter().map(target).collect());
        }
        Ok(endpoints)
    }
}
