//! A node's tables, of every backend.
//!
//! A packet meets few of a large node's chains, so each is fetched and parsed when it is first needed.

use std::{collections::HashMap, fmt, sync::Arc};

use elsa::sync::FrozenMap;
use model::{
    facts::rules::{self, Backend, ChainId, TableFamily, TableId},
    net::{Family, Hook},
};
use smol_str::SmolStr;

use crate::{
    Misprint, ipset, iptables, nft,
    rule::{Rule, Set, SetId, SetRef},
};

#[derive(Default)]
pub struct Ruleset {
    pub tables: Vec<Arc<Table>>,
    pub ipsets: ipset::Sets,
    /// Whether iptables-nft warned that there are legacy tables too, which it does not print.
    pub omits_legacy_tables: bool,
    pub misprint: Option<Misprint>,
}

impl Ruleset {
    /// The tables that see packets of `family`.
    pub fn tables_for(&self, family: Family) -> impl Iterator<Item = &Table> {
        self.tables.iter().map(Arc::as_ref).filter(move |table| table.may_see(family))
    }

    /// The tables of that name on the IP hooks. Each backend may have one.
    pub fn named(&self, name: &str, family: Family) -> impl Iterator<Item = &Table> {
        self.tables_for(family)
            .filter(move |table| table.name == name && !table.is_link_layer() && table.extent != Extent::Lost)
    }

    pub fn chain(&self, id: &ChainId) -> Option<&Chain> {
        let is_legacy = id.table.backend == Backend::IptablesLegacy;
        let is_its_table = |table: &&Arc<Table>| {
            table.name == id.table.name
                && table.is_legacy() == is_legacy
                && table.family.is_none_or(|family| family == id.table.family)
        };
        self.tables.iter().find(is_its_table)?.chain(&id.name)
    }
}

pub struct Table {
    pub name: SmolStr,
    /// `None` for a saved table of iptables, if neither a header nor an address tells.
    pub family: Option<TableFamily>,
    /// `None` for a saved table of iptables, if no header tells.
    pub backend: Option<Backend>,
    pub extent: Extent,
    pub base_chains: Vec<BaseChain>,
    /// Whether it is a table of iptables, as nft printed it.
    pub is_translated: bool,
    source: Box<dyn Source>,
    chains: FrozenMap<SmolStr, Box<Option<Chain>>>,
    sets: FrozenMap<SetId, Box<Option<Set>>>,
}

impl Table {
    pub fn new(
        name: &str,
        family: Option<TableFamily>,
        backend: Option<Backend>,
        base_chains: Vec<BaseChain>,
        source: impl Source + 'static,
    ) -> Self {
        let (source, chains, sets) = (Box::new(source), FrozenMap::new(), FrozenMap::new());
        let (extent, is_translated) = (Extent::Whole, false);
        Self { name: name.into(), family, backend, extent, base_chains, is_translated, source, chains, sets }
    }

    pub fn chain(&self, name: &str) -> Option<&Chain> {
        let read = || {
            let ChainText { rules, is_whole } = self.source.chain(name)?;
            let rules = rules.into_iter().map(|(handle, text)| Rule { handle, ..self.parse(&text) }).collect();
            let drops_by_policy = self.base_chain(name).is_some_and(|base| base.drops_by_policy);
            Some(Chain { name: name.into(), drops_by_policy, is_whole, rules })
        };
        self.chains.get(name).unwrap_or_else(|| self.chains.insert(name.into(), read().into())).as_ref()
    }

    pub fn base_chain(&self, name: &str) -> Option<&BaseChain> {
        self.base_chains.iter().find(|base| base.name == name)
    }

    /// `None` if it is not shown.
    pub fn set<'a>(&'a self, set: &'a SetRef) -> Option<&'a Set> {
        match set {
            SetRef::Anonymous(set) => Some(set),
            SetRef::Named(id) => self.named_set(id),
        }
    }

    pub fn named_set(&self, id: &SetId) -> Option<&Set> {
        let read = || self.source.set(id).map(|text| nft::parse_set(&text, id));
        self.sets.get(id).unwrap_or_else(|| self.sets.insert(id.clone(), read().into())).as_ref()
    }

    /// Visits the rules of many chains in one pass, and keeps none of them.
    pub fn each_rule(&self, is_wanted: impl Fn(&str) -> bool, mut visit: impl FnMut(&str, Rule)) {
        self.source.each_rule(&is_wanted, &mut |chain, text| visit(chain, self.parse(text)));
    }

    /// A table of iptables-nft may hold native rules too.
    pub fn parse(&self, text: &str) -> Rule {
        if iptables::is_rule(text) {
            return iptables::parse_rule(text, self.family == Some(TableFamily::Bridge));
        }
        let mut rule = nft::parse_rule(text);
        if self.is_translated {
            nft::distrust_translations(&mut rule);
        }
        rule
    }

    pub fn may_see(&self, family: Family) -> bool {
        self.family.and_then(TableFamily::ip_family).is_none_or(|own| own == family)
    }

    pub fn is_link_layer(&self) -> bool {
        matches!(self.family, Some(TableFamily::Bridge | TableFamily::Netdev))
    }

    pub fn is_legacy(&self) -> bool {
        self.backend == Some(Backend::IptablesLegacy)
    }

    /// As seen from one of its base chains. Only a saved dump can leave its backend open, and `explain` says so.
    pub fn id(&self, family: Family, base_chain: &str) -> TableId {
        match self.is_legacy() {
            true => TableId::new(Backend::IptablesLegacy, family, &self.name),
            false => TableId::in_kernel(self.family.unwrap_or(family.into()), &self.name, base_chain),
        }
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// How much of a table is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extent {
    Whole,
    /// Some chains are whole and others are not, as when it has no `COMMIT`.
    CutOff,
    /// Lines picked from it, as by `grep`. Any rule may be missing, and positions mean nothing.
    Excerpt,
    /// It holds native nftables rules, so iptables refused to print it.
    Unprintable,
    /// None of it. Nearly every node has it, and the rest of the dump is partial too.
    Lost,
}

/// A chain that the kernel calls.
#[derive(Clone, Debug, PartialEq)]
pub struct BaseChain {
    pub name: SmolStr,
    pub site: Site,
    pub priority: i32,
    pub is_nat: bool,
    /// Those whose ingress or egress it is on.
    pub devices: Vec<SmolStr>,
    pub drops_by_policy: bool,
}

/// Where a base chain is called. A bridge has hooks of the same names as IP's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Site {
    Ingress,
    Hook(Hook),
    Egress,
}

#[derive(Debug)]
pub struct Chain {
    pub name: SmolStr,
    pub drops_by_policy: bool,
    /// Whether no rule is missing from it.
    pub is_whole: bool,
    pub rules: Vec<Rule>,
}

impl Chain {
    pub fn summary(&self) -> rules::Chain {
        rules::Chain { drops_by_policy: self.drops_by_policy, rules: self.rules.iter().map(Rule::summary).collect() }
    }
}

/// Gives a table's contents, in the words of `iptables-save` or of `nft`.
pub trait Source: Send + Sync {
    /// `None` if there is no such chain.
    fn chain(&self, name: &str) -> Option<ChainText>;

    fn set(&self, id: &SetId) -> Option<SetText>;

    /// `visit` gets a chain's name and a rule's text.
    fn each_rule(&self, is_wanted: &dyn Fn(&str) -> bool, visit: &mut dyn FnMut(&str, &str));
}

#[derive(Clone, Debug, Default)]
pub struct ChainText {
    /// Each with its handle, if it has one.
    pub rules: Vec<(Option<u64>, Box<str>)>,
    pub is_whole: bool,
}

#[derive(Clone, Debug, Default)]
pub struct SetText {
    /// With commas between them.
    pub elements: String,
    /// Whether packets add elements to it.
    pub is_dynamic: bool,
    pub has_timeouts: bool,
}

/// A table whose text is all at hand.
#[derive(Default)]
pub struct Listed {
    pub chains: Vec<(SmolStr, ChainText)>,
    pub sets: HashMap<SmolStr, SetText>,
    index: HashMap<SmolStr, usize>,
}

impl Listed {
    /// Adds the chain if it is new.
    pub fn chain_mut(&mut self, name: &str) -> &mut ChainText {
        let index = self.index.get(name).copied().unwrap_or_else(|| {
            self.index.insert(name.into(), self.chains.len());
            self.chains.push((name.into(), ChainText { rules: Vec::new(), is_whole: true }));
            self.chains.len() - 1
        });
        &mut self.chains[index].1
    }

    pub fn has_chain(&self, name: &str) -> bool {
        self.index.contains_key(name)
    }

    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.chains.iter().flat_map(|(_, chain)| &chain.rules).map(|(_, text)| &**text)
    }
}

impl Source for Listed {
    fn chain(&self, name: &str) -> Option<ChainText> {
        Some(self.chains[*self.index.get(name)?].1.clone())
    }

    fn set(&self, id: &SetId) -> Option<SetText> {
        self.sets.get(&id.name).cloned()
    }

    fn each_rule(&self, is_wanted: &dyn Fn(&str) -> bool, visit: &mut dyn FnMut(&str, &str)) {
        for (name, chain) in self.chains.iter().filter(|(name, _)| is_wanted(name)) {
            chain.rules.iter().for_each(|(_, text)| visit(name, text));
        }
    }
}
