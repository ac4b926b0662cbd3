//! Native nftables rules are not evaluated. This lists those that could stop, translate or mark a packet,
//! so that no iptables rule is blamed, or cleared, in their place.

use std::{collections::HashSet, io};

use model::{
    facts::{
        evaluation::{Finding, Hazard},
        rules::{Action, Chain, ChainId, Excerpt, Rule, TableFamily},
    },
    net::{Family, Hook},
};
use smol_str::SmolStr;

use super::Rulebook;

/// Past this many chains behind one base chain, its rules count as unreadable.
const MAX_CHAINS: usize = 400;
/// `NF_NETDEV_INGRESS` and `NF_INET_INGRESS`.
const INGRESS: [(TableFamily, u32); 2] = [(TableFamily::Netdev, 0), (TableFamily::Inet, 5)];

impl Rulebook {
    /// Those on a hook, or with `None` those that see a packet before IP does. kube-proxy's own are left out.
    pub fn hazards(&mut self, family: Family, hook: Option<Hook>) -> io::Result<Vec<Hazard>> {
        let mut hazards = Vec::new();
        for table_family in [family.into(), TableFamily::Inet, TableFamily::Netdev, TableFamily::Bridge] {
            if !self.native_chains.contains_key(&table_family) {
                let chains = self.nft.native_base_chains(table_family)?;
                self.native_chains.insert(table_family, chains);
            }
            for (id, number) in self.native_chains[&table_family].clone() {
                let is_there = match (table_family, hook) {
                    (TableFamily::Bridge, hook) => hook.is_none(),
                    (_, None) => INGRESS.contains(&(table_family, number)),
                    (_, Some(hook)) => table_family != TableFamily::Netdev && number == hook as u32,
                };
                if is_there {
                    self.add_hazards(id, &mut hazards)?;
                }
            }
        }
        Ok(hazards)
    }

    fn add_hazards(&mut self, base: ChainId, hazards: &mut Vec<Hazard>) -> io::Result<()> {
        let mut seen = HashSet::new();
        let mut queue = vec![(vec![base.name.clone()], Vec::<Rule>::new())];
        while let Some((trail, conditions)) = queue.pop() {
            let id = base.table.chain(&trail[trail.len() - 1]);
            // A chain that is reached in two ways is read again only if they narrow the packets differently.
            let narrowing: Vec<_> = conditions.iter().map(|rule| (rule.protocol, rule.ports.clone())).collect();
            if !seen.insert((id.name.clone(), narrowing)) {
                continue;
            }
            if seen.len() > MAX_CHAINS {
                return Err(io::Error::other(format!("{base} leads to more than {MAX_CHAINS} chains")));
            }
            let Some(chain) = self.chain(&id)? else { continue };
            for (index, rule) in chain.rules.iter().enumerate() {
                let is_narrow = rule.protocol.is_some() || !rule.ports.is_empty();
                let conditions = || conditions.iter().chain(is_narrow.then_some(rule)).cloned().collect();
                for action in self.actions(&id, rule)? {
                    match action {
                        Action::Jump(target) => queue.push(([&trail[..], &[target]].concat(), conditions())),
                        Action::Drop
                        | Action::Reject
                        | Action::Divert
                        | Action::Dnat(_)
                        | Action::NoTrack
                        | Action::SetMark => {
                            let finding = finding(&id, &chain, index, &trail);
                            hazards.push(Hazard { finding, action, conditions: conditions() });
                        }
                        _ => {}
                    }
                }
            }
            if chain.drops_by_policy {
                let finding = finding(&id, &chain, chain.rules.len(), &trail);
                hazards.push(Hazard { finding, action: Action::Drop, conditions });
            }
        }
        Ok(())
    }

    /// All that a rule may do: its own action, or those in its verdict map.
    pub(super) fn actions(&mut self, chain: &ChainId, rule: &Rule) -> io::Result<Vec<Action>> {
        let Some(map) = &rule.verdict_map else { return Ok(vec![rule.action.clone()]) };
        let elements = self.nft.elements(&chain.table, map)?.ok_or(io::ErrorKind::NotFound)?;
        let mut actions: Vec<_> = elements.into_iter().map(|element| element.action).collect();
        actions.dedup();
        Ok(actions)
    }
}

fn finding(id: &ChainId, chain: &Chain, index: usize, trail: &[SmolStr]) -> Finding {
    Finding { excerpt: Excerpt::new(id, chain, index), texts: Vec::new(), trail: trail.to_vec(), near_miss: None }
}
