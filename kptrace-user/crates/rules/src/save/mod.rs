//! Reads what `iptables-save`, `iptables -S` and `ipset save` print, as people save and paste it.
//!
//! Rules are kept as text and split into options on demand, since a packet meets few of them.

mod error;
mod lines;
mod listing;
pub mod options;
mod reader;
mod section;
pub mod sets;
mod summary;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use model::{
    facts::rules::{self, Backend},
    net::Family,
};
use smol_str::SmolStr;

use self::sets::Sets;

pub use error::{Expected, ParseError};
pub use summary::summarize;

/// Blank text is a dump with no tables: `iptables-save` prints just that on a node with no rules.
pub fn parse(text: &str) -> Result<Dump, ParseError> {
    reader::read(text)
}

#[derive(Debug, Default)]
pub struct Dump {
    pub tables: Vec<Table>,
    pub sets: Sets,
    /// Whether iptables-nft warned that there are legacy tables too, which it does not print.
    pub omits_legacy_tables: bool,
}

impl Dump {
    pub fn summary(&self, table: &str, chain: &str, family: Family) -> Option<rules::Chain> {
        let table = self.table(table, family)?;
        Some(table.summary(table.chain(chain)?))
    }

    /// Each rule's `-A CHAIN …` line, without counters. Empty for an unknown chain.
    pub fn rule_texts(&self, table: &str, chain: &str) -> Vec<&str> {
        let chain = self.tables.iter().filter(|each| each.name == table).find_map(|table| table.chain(chain));
        chain.iter().flat_map(|chain| &chain.rules).map(AsRef::as_ref).collect()
    }

    /// The table that applies to packets of `family`; a whole one rather than an excerpt.
    pub fn table(&self, name: &str, family: Family) -> Option<&Table> {
        let tables = self.tables.iter().filter(|table| table.name == name && table.may_be(family));
        tables.min_by_key(|table| (table.extent, table.family.is_none()))
    }
}

#[derive(Debug)]
pub struct Table {
    pub name: SmolStr,
    /// `None` if neither a header nor an address tells.
    pub family: Option<Family>,
    /// `None` if no header tells.
    pub backend: Option<Backend>,
    pub extent: Extent,
    pub chains: Vec<Chain>,
    index: HashMap<SmolStr, usize>,
}

impl Table {
    pub fn chain(&self, name: &str) -> Option<&Chain> {
        self.chains.get(*self.index.get(name)?)
    }

    fn summary(&self, chain: &Chain) -> rules::Chain {
        let rules = chain.rules.iter().map(|text| summarize(text, self)).collect();
        rules::Chain { drops_by_policy: chain.drops_by_policy, rules }
    }

    pub fn may_be(&self, family: Family) -> bool {
        self.family.is_none_or(|own| own == family)
    }
}

/// How much of a table the text shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extent {
    Whole,
    /// It has no `COMMIT`. Its last rule is left out, since that may be cut too.
    CutOff,
    /// Lines picked from it, as by `grep`. Any rule may be missing, and positions mean nothing.
    Excerpt,
    /// It holds native nftables rules, so iptables refused to print it.
    Unprintable,
}

#[derive(Debug)]
pub struct Chain {
    pub name: SmolStr,
    pub drops_by_policy: bool,
    /// Whether no rule is missing from it.
    pub is_whole: bool,
    pub rules: Vec<Box<str>>,
}
