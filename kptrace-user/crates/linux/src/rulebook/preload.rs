//! Reads ahead all that a prediction can come to, since the rules may change before it is made.

use std::{collections::HashSet, io, sync::Arc};

use model::net::Family;
use rules::{
    Ruleset, Table,
    owner::kube_proxy::Proxy,
    rule::{Action, Element, Expression, Field, Pattern, Rule, Side, Test},
};

use super::{Rulebook, Tables};

impl Rulebook {
    /// For SYNs to one port, or with `None` to any NodePort. The other Services' chains are left unread.
    pub fn preloaded(&mut self, family: Family, port: Option<u16>) -> io::Result<Arc<Ruleset>> {
        self.read(family, Tables::All, |rules| {
            let mut ports = HashSet::from_iter(port);
            for proxy in Proxy::all(rules, family) {
                // These read chains and sets of their own.
                (_, _) = (proxy.pod_network(), proxy.is_in_ipvs_mode());
                _ = proxy.ports_near(model::net::Address { ip: [0; 4].into(), port: 0 });
                let node_ports = proxy
                    .entries()
                    .into_iter()
                    .map(|entry| entry.port)
                    .filter(|entry| entry.ip.is_none() && port.is_none());
                ports.extend(node_ports.map(|entry| entry.port));
            }
            rules.tables.iter().for_each(|table| load(table, &ports));
            rules.clone()
        })
    }
}

fn load(table: &Table, ports: &HashSet<u16>) {
    let is_wanted = |pattern: &Pattern| pattern.exact().is_none_or(|port| ports.contains(&(port as u16)));
    let mut queue: Vec<_> = table.base_chains.iter().map(|base| (base.name.as_str(), base.is_nat)).collect();
    let mut seen = HashSet::new();
    while let Some((name, is_nat)) = queue.pop() {
        // Only kube-proxy's are many, and until it translates a SYN, that has the port which the client asked for.
        let is_by_port =
            is_nat && (table.name == rules::owner::kube_proxy::TABLE || name == rules::owner::kube_proxy::SERVICES);
        for rule in
            seen.insert((name, is_nat)).then(|| table.chain(name)).flatten().iter().flat_map(|chain| &chain.rules)
        {
            if !is_by_port || port_of(rule).is_none_or(is_wanted) {
                let targets = actions(table, rule, |pattern| !is_by_port || is_wanted(pattern));
                queue.extend(targets.into_iter().filter_map(Action::target).map(|target| (target, is_nat)));
            }
        }
    }
}

const PORT: Expression = Expression::Field(Field::Port(Side::Destination));

fn port_of(rule: &Rule) -> Option<&Pattern> {
    rule.matches().find_map(|it| {
        if let Test::Compare { of: PORT, with, is_negated: false } = &it.test { Some(with) } else { None }
    })
}

/// Reads a rule's sets, and gives its actions with those of its maps for the wanted ports.
fn actions<'t>(table: &'t Table, rule: &'t Rule, is_wanted: impl Fn(&Pattern) -> bool) -> Vec<&'t Action> {
    for it in rule.matches() {
        if let Test::Lookup { set, .. } = &it.test {
            table.set(set);
        }
    }
    let of_action = |action: &'t Action| {
        let Action::Map { key, map } = action else { return vec![action] };
        let is_for_port = |element: &&Element| {
            key.iter().zip(&element.key).all(|(part, pattern)| *part != PORT || is_wanted(pattern))
        };
        table.set(map).iter().flat_map(|map| &map.elements).filter(is_for_port).map(|element| &element.action).collect()
    };
    rule.actions().flat_map(of_action).collect()
}
