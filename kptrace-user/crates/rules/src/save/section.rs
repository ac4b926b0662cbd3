//! One table while it is being read, and what can be worked out about it when no header tells.

use std::collections::HashMap;

use model::{
    facts::rules::Backend,
    net::{Family, Hook},
};

use super::{
    Chain, Extent, Table,
    options::{network, options},
};

pub struct Section<'a> {
    /// Its first line, and that line's number.
    pub start: (usize, &'a str),
    pub has_header: bool,
    origin: Origin<'a>,
    table: Table,
    /// The chains of its `-P` lines.
    policies: Vec<Hook>,
    /// The index of the chain that got the latest rule.
    latest: Option<usize>,
}

/// What a header or a shell prompt says about the table below it.
#[derive(Default)]
pub struct Origin<'a> {
    pub table: Option<&'a str>,
    pub family: Option<Family>,
    pub backend: Option<Backend>,
    pub is_filtered: bool,
}

impl<'a> Section<'a> {
    pub fn new(start: (usize, &'a str), origin: Origin<'a>) -> Self {
        let table = Table::empty("", Extent::Whole);
        Self { start, has_header: false, origin, table, policies: Vec::new(), latest: None }
    }

    /// `None` if there is no such policy.
    pub fn declare(&mut self, chain: &str, policy: &str) -> Option<()> {
        let index = self.chain_index(chain);
        self.table.chains[index].drops_by_policy = policy == "DROP";
        ["ACCEPT", "DROP", "-"].contains(&policy).then_some(())
    }

    pub fn set_policy(&mut self, chain: &str, policy: &str) -> Option<()> {
        self.policies.push(hook(chain)?);
        self.declare(chain, policy)
    }

    pub fn append(&mut self, chain: &str, text: &str) {
        let index = self.chain_index(chain);
        self.table.chains[index].rules.push(text.into());
        self.latest = Some(index);
    }

    /// `iptables -S` starts each table with its policies, in the order of the hooks.
    pub fn ends_before_policy_of(&self, chain: &str) -> bool {
        let is_in_order = self.policies.last().zip(hook(chain)).is_some_and(|(last, next)| (*last as u8) < next as u8);
        !self.has_header && (self.latest.is_some() || !is_in_order)
    }

    /// Whether it starts as a whole table does.
    pub fn shows_a_table(&self) -> bool {
        self.has_header || (self.table_by_policies().is_some() && !self.origin.is_filtered)
    }

    pub fn finish(mut self, is_committed: bool) -> Table {
        let name = self.origin.table.or(self.table_by_policies()).unwrap_or_else(|| self.table_by_targets());
        self.table.name = name.into();
        self.table.backend = self.origin.backend;
        self.table.family = self.family_by_addresses().or(self.origin.family);
        let whole_chains = if !self.shows_a_table() {
            self.table.extent = Extent::Excerpt;
            0
        } else if self.has_header && !is_committed {
            self.table.extent = Extent::CutOff;
            if let Some(latest) = self.latest {
                self.table.chains[latest].rules.pop();
            }
            // Rules are printed chain by chain, so only the chains before the last with a rule are finished.
            self.table.chains.iter().rposition(|chain| !chain.rules.is_empty()).unwrap_or(0)
        } else {
            self.table.chains.len()
        };
        self.table.chains[..whole_chains].iter_mut().for_each(|chain| chain.is_whole = true);
        self.table
    }

    fn chain_index(&mut self, name: &str) -> usize {
        let Table { chains, index, .. } = &mut self.table;
        index.get(name).copied().unwrap_or_else(|| {
            index.insert(name.into(), chains.len());
            chains.push(Chain { name: name.into(), drops_by_policy: false, is_whole: false, rules: Vec::new() });
            chains.len() - 1
        })
    }

    /// Each table has its own set of built-in chains, but for security, which has filter's.
    fn table_by_policies(&self) -> Option<&'static str> {
        use Hook::*;
        match self.policies[..] {
            [Input, Forward, Output] => Some("filter"),
            [Prerouting, Input, Output, Postrouting] | [Prerouting, Output, Postrouting] => Some("nat"),
            [Prerouting, Input, Forward, Output, Postrouting] => Some("mangle"),
            [Prerouting, Output] => Some("raw"),
            _ => None,
        }
    }

    fn table_by_targets(&self) -> &'static str {
        const OF_NAT: [&str; 9] =
            ["DNAT", "SNAT", "MASQUERADE", "REDIRECT", "KUBE-SV", "KUBE-SEP-", "KUBE-EXT-", "KUBE-XLB-", "KUBE-MARK-"];
        let mut targets = self.rules().flat_map(options).filter(|option| option.name == "-j");
        if targets.any(|target| OF_NAT.iter().any(|start| target.value.starts_with(start))) { "nat" } else { "filter" }
    }

    fn family_by_addresses(&self) -> Option<Family> {
        let mut addresses = self.rules().flat_map(options).filter(|option| ["-s", "-d"].contains(&option.name));
        addresses.find_map(|option| network(option.value)).map(|network| Family::of(network.addr()))
    }

    fn rules(&self) -> impl Iterator<Item = &str> {
        self.table.chains.iter().flat_map(|chain| &chain.rules).map(AsRef::as_ref)
    }
}

impl Table {
    pub(super) fn empty(name: &str, extent: Extent) -> Self {
        Self { name: name.into(), family: None, backend: None, extent, chains: Vec::new(), index: HashMap::new() }
    }
}

fn hook(chain: &str) -> Option<Hook> {
    Hook::ALL.into_iter().find(|hook| hook.name() == chain)
}
