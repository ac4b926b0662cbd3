//! Questions about all of the node's rules, whoever wrote them.

use std::{collections::HashSet, io};

use model::{
    facts::rules::{Action, Backend, ChainId, Excerpt, TableId},
    net::{Family, Hook},
};

use super::{Rulebook, legacy};

/// A firewall's chains are few. A network policy's may be thousands, and name no NodePort.
const MAX_CHAINS: usize = 200;

impl Rulebook {
    pub fn backends(&mut self, family: Family) -> io::Result<Vec<Backend>> {
        let mut backends = Vec::new();
        for (id, _) in self.base_chains(family)? {
            if !backends.contains(&id.table.backend)
                && self.chain(&id)?.is_some_and(|chain| chain.drops_by_policy || !chain.rules.is_empty())
            {
                backends.push(id.table.backend);
            }
        }
        Ok(backends)
    }

    /// The rules of others on the INPUT hook that accept, drop or reject one TCP port by its number.
    pub fn input_rules(&mut self, family: Family, port: u16) -> io::Result<Vec<Excerpt>> {
        let is_input = |(id, hook): &(ChainId, Hook)| {
            *hook == Hook::Input && !matches!(id.table.name.as_str(), "nat" | "kube-proxy")
        };
        let mut queue: Vec<ChainId> =
            self.base_chains(family)?.into_iter().filter(is_input).map(|(id, _)| id).collect();
        let (mut seen, mut found) = (HashSet::new(), Vec::new());
        while let Some(id) = queue.pop().filter(|_| seen.len() < MAX_CHAINS) {
            if id.name.starts_with("KUBE-") || !seen.insert(id.clone()) {
                continue;
            }
            let Some(chain) = self.chain(&id)? else { continue };
            for (index, rule) in chain.rules.iter().enumerate() {
                queue.extend(rule.target().map(|target| id.table.chain(target)));
                let is_verdict = matches!(rule.action, Action::Accept | Action::Drop | Action::Reject);
                if is_verdict && rule.tcp_ports().iter().any(|range| range.contains(&port)) {
                    found.push(Excerpt::new(&id, &chain, index));
                }
            }
        }
        found.truncate(8);
        Ok(found)
    }

    /// Those of iptables are listed whether or not they exist.
    pub fn base_chains(&mut self, family: Family) -> io::Result<Vec<(ChainId, Hook)>> {
        let mut chains = self.nft.base_chains(family)?;
        for table in legacy::tables(family) {
            let table = TableId::new(Backend::IptablesLegacy, family, &table);
            chains.extend(Hook::ALL.map(|hook| (table.chain(hook.name()), hook)));
        }
        Ok(chains)
    }
}
