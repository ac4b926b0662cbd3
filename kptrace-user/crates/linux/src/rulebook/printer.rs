//! Has the node's own tools print rules, and keeps each listing for as long as it is true.

use std::{collections::HashMap, io};

use model::{
    facts::rules::{Backend, ChainId, Excerpt, TableId},
    text,
};
use rules::save;
use smol_str::SmolStr;

use super::{pace::Pace, tools};

/// A chain is listed in milliseconds and a large table in seconds, but each listing starts a process.
const MAX_SINGLE_CHAINS: usize = 16;

/// A table, or one of its chains.
type Part = (TableId, Option<SmolStr>);

#[derive(Default)]
pub struct Printer {
    generation: Option<u32>,
    listings: HashMap<Part, Listing>,
    pace: Pace,
}

enum Listing {
    Iptables(save::Dump),
    Nft(String),
}

impl Printer {
    pub(super) fn print(
        &mut self,
        excerpt: &Excerpt,
        drops_by_policy: bool,
        generation: Option<u32>,
    ) -> io::Result<Vec<(usize, String)>> {
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.listings.clear();
        }
        let ChainId { table, name: chain } = &excerpt.chain;
        let rules = excerpt.rules.iter();
        let mut texts: Vec<_> = match self.listing(&excerpt.chain)? {
            Listing::Iptables(dump) => {
                let lines = dump.rule_texts(&table.name, chain);
                rules.filter_map(|(position, _)| Some((*position, lines.get(position - 1)?.to_string()))).collect()
            }
            Listing::Nft(listing) => rules
                .filter_map(|(position, rule)| Some((*position, nft_rule(listing, rule.handle?)?.into())))
                .collect(),
        };
        if excerpt.rule().is_none() && drops_by_policy {
            texts.push((
                excerpt.position,
                if table.backend == Backend::Nftables { "policy drop".into() } else { format!("-P {chain} DROP") },
            ));
        }
        Ok(texts)
    }

    fn listing(&mut self, chain: &ChainId) -> io::Result<&Listing> {
        let (single, whole) = ((chain.table.clone(), Some(chain.name.clone())), (chain.table.clone(), None));
        let has_many = self.listings.keys().filter(|(table, _)| *table == chain.table).count() >= MAX_SINGLE_CHAINS;
        let is_single = self.listings.contains_key(&single) || !has_many && text::is_plain_name(&chain.name);
        let part = if is_single { single } else { whole };
        if !self.listings.contains_key(&part) {
            let listing = self.pace.run(|| list(&part))?;
            self.listings.insert(part.clone(), listing);
        }
        Ok(&self.listings[&part])
    }
}

fn list((table, chain): &Part) -> io::Result<Listing> {
    let dump = match (table.backend, table.family.ip_family()) {
        (Backend::IptablesNft, Some(family)) => tools::list(family, &table.name, chain.as_deref())?,
        (Backend::IptablesLegacy, Some(family)) => tools::save(table.backend, family, &["-t", &table.name])?,
        _ if !text::is_plain_name(&table.name) => {
            return Err(io::Error::other("nft would read the table's name as a command"));
        }
        _ => {
            let (kind, family) = (if chain.is_some() { "chain" } else { "table" }, table.family.to_string());
            let fixed = ["--handle", "--terse", "--stateless", "list", kind, &family, &table.name];
            let arguments: Vec<_> = fixed.into_iter().chain(chain.as_deref()).collect();
            return tools::run("nft", &arguments).map(Listing::Nft);
        }
    };
    save::parse(&dump).map(Listing::Iptables).map_err(io::Error::other)
}

/// Chains and sets have handles too, on lines that open a block.
fn nft_rule(listing: &str, handle: u64) -> Option<&str> {
    let suffix = format!(" # handle {handle}");
    listing.lines().find_map(|line| line.strip_suffix(&suffix).filter(|rule| rule.starts_with("\t\t"))).map(str::trim)
}
