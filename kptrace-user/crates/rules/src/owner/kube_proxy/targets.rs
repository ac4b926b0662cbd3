//! Finds where kube-proxy's rules translate each Service's traffic to. It reads most of their chains.

use std::collections::{BTreeSet, HashMap, HashSet};

use model::net::Address;
use smol_str::SmolStr;

use super::{PortName, Proxy, SERVICES, service_in_chain, service_in_comment};
use crate::rule::{Action, Rule, SetRef};

type Targets = HashMap<PortName, BTreeSet<Address>>;

impl Proxy<'_> {
    pub fn targets(self) -> Targets {
        if self.is_native() { self.targets_by_chain_names() } else { self.targets_by_jumps() }
    }

    pub fn all_targets(self) -> HashSet<Address> {
        if self.is_native() {
            return self.targets_by_chain_names().into_values().flatten().collect();
        }
        let mut all = HashSet::new();
        self.table.each_rule(|chain| chain.starts_with("KUBE-SEP-"), |_, rule| all.extend(dnat_targets(&rule)));
        all
    }

    /// Each endpoint has a chain of its own, or a Service's chain has one map of them all. Newer versions write the
    /// second form for every Service without session affinity.
    fn targets_by_chain_names(self) -> Targets {
        let add = |targets: &mut Targets, chain: &str, rule: Rule| {
            if let Some(port) = service_in_chain(chain) {
                targets.entry(port).or_default().extend(dnat_targets(&rule));
            }
        };
        let (mut by_chains, mut by_maps) = (Targets::new(), Targets::new());
        self.table.each_rule(|chain| chain.starts_with("endpoint-"), |chain, rule| add(&mut by_chains, chain, rule));
        let may_have_map = |chain: &str| {
            (chain.starts_with("service-") || chain.starts_with("local-"))
                && service_in_chain(chain).is_some_and(|port| by_chains.get(&port).is_none_or(BTreeSet::is_empty))
        };
        self.table.each_rule(may_have_map, |chain, rule| add(&mut by_maps, chain, rule));
        by_chains.extend(by_maps);
        by_chains
    }

    /// In a large cluster only the first rule on a Service's way has a comment.
    fn targets_by_jumps(self) -> Targets {
        let (mut firsts, mut chains) = (Vec::new(), HashMap::<SmolStr, (Vec<SmolStr>, Vec<Address>)>::new());
        self.table.each_rule(
            |chain| chain.starts_with("KUBE-"),
            |chain, rule| {
                let jump = rule.target().map(SmolStr::from);
                if [SERVICES, "KUBE-NODEPORTS"].contains(&chain) {
                    return firsts.extend(rule.comment.as_deref().and_then(service_in_comment).zip(jump));
                }
                let (jumps, targets) = chains.entry(chain.into()).or_default();
                jumps.extend(jump);
                targets.extend(dnat_targets(&rule));
            },
        );
        let mut all = Targets::new();
        for (port, first) in firsts {
            let (found, mut queue, mut seen) = (all.entry(port).or_default(), vec![&first], HashSet::new());
            while let Some(name) = queue.pop() {
                if let Some((jumps, targets)) = chains.get(name).filter(|_| seen.insert(name)) {
                    queue.extend(jumps);
                    found.extend(targets);
                }
            }
        }
        all
    }
}

fn dnat_targets(rule: &Rule) -> Vec<Address> {
    let target = |action: &Action| match action {
        Action::Nat(nat) if nat.side == crate::rule::Side::Destination => nat.address(),
        _ => None,
    };
    let all = rule.actions().flat_map(|action| match action {
        Action::Map { map: SetRef::Anonymous(map), .. } => {
            map.elements.iter().filter_map(|it| target(&it.action)).collect()
        }
        action => Vec::from_iter(target(action)),
    });
    all.collect()
}
