//! One table while it is being read, and what can be worked out about it when no header tells.

use model::{
    facts::rules::{Backend, TableFamily},
    net::{Family, Hook},
};
use smol_str::SmolStr;

use super::{
    base_chains,
    options::{network, options},
};
use crate::{Extent, Listed, Table, owner::kube_proxy};

pub struct Section<'a> {
    /// Its first line, and that line's number.
    pub start: (usize, &'a str),
    pub has_header: bool,
    origin: Origin<'a>,
    listed: Listed,
    /// The chains of its `-P` lines.
    policies: Vec<Hook>,
    dropping: Vec<Hook>,
    /// In ebtables a user's chain has a policy too, which acts as its last rule.
    last_rules: Vec<(SmolStr, String)>,
    /// The chain that got the latest rule.
    latest: Option<SmolStr>,
}

/// What a header or a shell prompt says about the table below it.
#[derive(Default)]
pub struct Origin<'a> {
    pub table: Option<&'a str>,
    pub family: Option<TableFamily>,
    pub backend: Option<Backend>,
    pub is_filtered: bool,
}

impl<'a> Section<'a> {
    pub fn new(start: (usize, &'a str), origin: Origin<'a>) -> Self {
        let (listed, policies, dropping, last_rules) = Default::default();
        Self { start, has_header: false, origin, listed, policies, dropping, last_rules, latest: None }
    }

    fn is_ebtables(&self) -> bool {
        self.origin.family == Some(TableFamily::Bridge)
    }

    /// `None` if there is no such policy.
    pub fn declare(&mut self, chain: &str, policy: &str) -> Option<()> {
        self.listed.chain_mut(chain);
        match (hook(chain), policy) {
            (Some(hook), "DROP") => self.dropping.push(hook),
            (None, "ACCEPT" | "DROP") if self.is_ebtables() => {
                self.last_rules.push((chain.into(), format!("-A {chain} -j {policy}")));
            }
            _ => {}
        }
        (["ACCEPT", "DROP", "-"].contains(&policy) || self.is_ebtables() && policy == "RETURN").then_some(())
    }

    pub fn set_policy(&mut self, chain: &str, policy: &str) -> Option<()> {
        self.policies.push(hook(chain)?);
        self.declare(chain, policy)
    }

    pub fn append(&mut self, chain: &str, text: &str) {
        self.listed.chain_mut(chain).rules.push((None, text.into()));
        self.latest = Some(chain.into());
    }

    /// `iptables -S` starts each table with its policies, in the order of the hooks.
    pub fn ends_before_policy_of(&self, chain: &str) -> bool {
        !self.has_header && (self.latest.is_some() || !self.is_next_hook(chain))
    }

    /// Whether it is built in, and iptables lists it after those that this table has so far.
    pub fn is_next_hook(&self, chain: &str) -> bool {
        self.policies.last().zip(hook(chain)).is_some_and(|(last, next)| (*last as u8) < next as u8)
    }

    /// Whether it starts as a whole table does.
    pub fn shows_a_table(&self) -> bool {
        self.has_header || (self.table_by_policies().is_some() && !self.origin.is_filtered)
    }

    pub fn finish(mut self, is_committed: bool) -> Table {
        let (extent, whole_chains) = if !self.shows_a_table() {
            (Extent::Excerpt, 0)
        } else if self.has_header && !is_committed && !self.is_ebtables() {
            // Its last rule may be cut too.
            if let Some(latest) = &self.latest {
                self.listed.chain_mut(latest).rules.pop();
            }
            // Rules are printed chain by chain, so only the chains before the last with a rule are finished.
            (Extent::CutOff, self.listed.chains.iter().rposition(|(_, chain)| !chain.rules.is_empty()).unwrap_or(0))
        } else {
            (Extent::Whole, self.listed.chains.len())
        };
        self.listed.chains[whole_chains..].iter_mut().for_each(|(_, chain)| chain.is_whole = false);
        self.into_table(extent)
    }

    /// Each chain of a listing is whole, but it may not have them all.
    pub fn finish_listing(self) -> Table {
        let extent = if self.shows_a_table() { Extent::Whole } else { Extent::CutOff };
        self.into_table(extent)
    }

    fn into_table(mut self, extent: Extent) -> Table {
        for (chain, text) in std::mem::take(&mut self.last_rules) {
            self.append(&chain, &text);
        }
        let name = self.origin.table.or(self.table_by_policies()).unwrap_or_else(|| self.table_by_targets());
        let family = self.family_by_addresses().filter(|_| !self.is_ebtables()).or(self.origin.family);
        let mut base_chains = base_chains(name, family, |hook| self.dropping.contains(&hook));
        base_chains.retain(|base| extent != Extent::Whole || self.listed.has_chain(&base.name));
        let mut table = Table::new(name, family, self.origin.backend, base_chains, self.listed);
        table.extent = extent;
        table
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
        let is_of_nat =
            |target| ["DNAT", "SNAT", "MASQUERADE", "REDIRECT"].contains(&target) || kube_proxy::is_in_nat(target);
        let mut targets = self.listed.texts().flat_map(options).filter(|option| option.name == "-j");
        let has_nat_hook = [Hook::Prerouting, Hook::Postrouting].iter().any(|hook| self.policies.contains(hook));
        if has_nat_hook || targets.any(|target| is_of_nat(target.value)) { "nat" } else { "filter" }
    }

    fn family_by_addresses(&self) -> Option<TableFamily> {
        let mut addresses = self.listed.texts().flat_map(options).filter(|option| ["-s", "-d"].contains(&option.name));
        addresses.find_map(|option| network(option.value)).map(|network| Family::of(network.addr()).into())
    }
}

fn hook(chain: &str) -> Option<Hook> {
    Hook::ALL.into_iter().find(|hook| hook.name() == chain)
}
