//! Reads dumps as people save and paste them, and joins those of one node.

use std::{collections::HashSet, fmt, sync::Arc};

use model::facts::rules::{Backend, TableId};

use crate::{Extent, ParseError, Ruleset, Table, iptables, nft};

/// `text` may hold the output of several tools. Blank text has no tables: the tools print just that on a
/// node with no rules.
pub fn parse(text: &str) -> Result<Ruleset, ParseError> {
    let (native, rest) = nft::read(text)?;
    let mut rules = iptables::read(&rest, !native.is_empty())?;
    rules.add(Ruleset { tables: native.into_iter().map(Arc::new).collect(), ..Ruleset::default() })?;
    Ok(rules)
}

impl Ruleset {
    /// Takes in another dump of the same node.
    pub fn add(&mut self, other: Self) -> Result<(), ParseError> {
        for table in other.tables {
            match self.tables.iter_mut().find(|known| is_same(known, &table)) {
                Some(known) if rank(known) == rank(&table) && table.extent <= Extent::CutOff => {
                    return Err(ParseError::TableTwice(table.name.to_string()));
                }
                Some(known) if rank(&table) < rank(known) => *known = table,
                Some(_) => {}
                None => self.tables.push(table),
            }
        }
        self.ipsets.add(other.ipsets);
        let has_legacy_tables = self.tables.iter().any(|table| table.is_legacy());
        self.omits_legacy_tables = (self.omits_legacy_tables || other.omits_legacy_tables) && !has_legacy_tables;
        self.misprint = self.misprint.or(other.misprint);
        Ok(())
    }
}

/// nft lists the tables of iptables-nft too, but cannot print all of their matches.
fn rank(table: &Table) -> (Extent, bool) {
    (table.extent, table.backend == Some(Backend::Nftables))
}

fn is_same(one: &Table, other: &Table) -> bool {
    let is_same_family = match (one.family, other.family) {
        (Some(one), Some(other)) => one == other,
        (known, None) | (None, known) => known.is_none_or(|family| family.ip_family().is_some()),
    };
    // Some versions of iptables-nft write the same header as iptables-legacy.
    let is_same_backend = || {
        let is_partial = one.extent.max(other.extent) > Extent::CutOff;
        let is_listed_by_nft = [one, other].iter().any(|table| table.backend == Some(Backend::Nftables));
        is_partial || one.is_legacy() == other.is_legacy() || is_listed_by_nft && lengths(one) == lengths(other)
    };
    let is_comparable = |table: &Table| {
        table.backend != Some(Backend::Nftables) || TableId::IPTABLES_NAMES.contains(&table.name.as_str())
    };
    let may_be_one = one.backend == other.backend || is_comparable(one) && is_comparable(other);
    one.name == other.name && is_same_family && may_be_one && is_same_backend()
}

/// The chains that have rules, and how many rules they have in all.
fn lengths(table: &Table) -> (HashSet<String>, usize) {
    let (mut chains, mut count) = (HashSet::new(), 0);
    table.each_rule(|_| true, |chain, _| (_, count) = (chains.insert(chain.into()), count + 1));
    (chains, count)
}

/// What an old `iptables-save` does to the rules of a newer iptables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Misprint {
    /// Before 1.8.8, iptables-nft silently leaves out the `-m mark` that later versions write.
    OmitsMarks,
    /// It prints a DNAT as one to port 0.
    GarblesDnat,
}

impl fmt::Display for Misprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OmitsMarks => {
                "a rule of Kubernetes' lacks its `-m mark`. An iptables-save before 1.8.8 silently leaves that match \
                 out of the rules that a newer iptables wrote, so any rule here may have lost one"
            }
            Self::GarblesDnat => {
                "this iptables-save is too old to print the DNAT rules that a newer iptables wrote, so the endpoints \
                 are not known"
            }
        })
    }
}
