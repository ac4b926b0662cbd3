//! Gathers lines into tables.

use std::sync::Arc;

use model::{
    facts::rules::{Backend, TableFamily, TableId},
    net::Family,
};

use super::{
    lines::{Line, lines},
    listing,
    options::Words,
    section::{Origin, Section},
    unseen_table,
};
use crate::{Expected, Extent, Misprint, ParseError, Ruleset, Table, owner::kube_proxy};

/// Text with no table in it is an error, unless it is blank or `is_beside_others`.
pub fn read(text: &str, is_beside_others: bool) -> Result<Ruleset, ParseError> {
    let mut reader = Reader::default();
    for (number, line, kind) in lines(text) {
        reader.take(number, line, kind)?;
    }
    reader.close(false)?;
    let Reader { mut rules, mut tables, first_stray, .. } = reader;
    if let Some((number, line)) = first_stray.filter(|_| tables.is_empty()) {
        match listing::read(text) {
            Some(listed) => tables = listed?,
            None if is_beside_others || !rules.ipsets.is_empty() => {}
            None => return Err(ParseError::unexpected(number, Expected::Dump, line)),
        }
    }
    // A whole dump leaves out the tables that are not loaded. Of a partial one, that is believed only for the
    // tables that many nodes lack.
    if let Some(partial) = tables.iter().find(|table| matches!(table.extent, Extent::CutOff | Extent::Excerpt)) {
        let lost = ["nat", "filter"].into_iter().filter(|name| tables.iter().all(|table| table.name != *name));
        let lost: Vec<_> = lost.map(|name| unseen_table(name, partial.family, Extent::Lost)).collect();
        tables.extend(lost);
    }
    rules.add(Ruleset { tables: tables.into_iter().map(Arc::new).collect(), ..Ruleset::default() })?;
    Ok(rules)
}

#[derive(Default)]
struct Reader<'a> {
    rules: Ruleset,
    tables: Vec<Table>,
    /// Whether a header shows a version that prints every match of iptables-nft's, or shows the legacy backend.
    prints_marks: bool,
    section: Option<Section<'a>>,
    /// What the lines so far say about the next table.
    origin: Origin<'a>,
    first_stray: Option<(usize, &'a str)>,
    /// A line that is no part of a dump, since the open section's last line.
    interruption: Option<(usize, &'a str)>,
}

impl<'a> Reader<'a> {
    fn take(&mut self, number: usize, line: &'a str, kind: Line<'a>) -> Result<(), ParseError> {
        let unexpected = |expected| ParseError::unexpected(number, expected, line);
        match kind {
            Line::Table(name) => {
                self.close(false)?;
                if !TableId::IPTABLES_NAMES.contains(&name) && name != "broute" {
                    return Err(unexpected(Expected::TableName));
                }
                self.origin.table = Some(name);
                self.section(number, line)?.has_header = true;
            }
            Line::Declaration { chain, policy } => {
                self.section(number, line)?.declare(chain, policy).ok_or_else(|| unexpected(Expected::Policy))?;
            }
            Line::Policy { chain, policy } => {
                if self.section.as_ref().is_some_and(|section| section.ends_before_policy_of(chain)) {
                    self.close(false)?;
                }
                self.section(number, line)?.set_policy(chain, policy).ok_or_else(|| unexpected(Expected::Policy))?;
            }
            Line::NewChain(chain) => _ = self.section(number, line)?.declare(chain, "-"),
            Line::Rule { chain, text } => {
                self.rules.misprint = self.rules.misprint.or_else(|| self.misprint(chain, text));
                self.section(number, line)?.append(chain, text);
            }
            Line::Commit if self.section.is_some() => {
                self.section(number, line)?;
                self.close(true)?;
            }
            Line::Set if self.rules.ipsets.read(line) => {}
            Line::Command => {
                self.close(false)?;
                self.origin = command_origin(line);
                self.first_stray.get_or_insert((number, line));
            }
            Line::Comment => self.comment(number, line),
            // Nothing follows the last rule of `iptables -S` to show that it was wrapped.
            Line::Other if is_rest_of_rule(line) && self.section.as_ref().is_some_and(Section::shows_a_table) => {
                return Err(unexpected(Expected::Rule));
            }
            Line::Commit | Line::Set | Line::Other => {
                self.first_stray.get_or_insert((number, line));
                self.interruption.get_or_insert((number, line));
            }
        }
        Ok(())
    }

    fn misprint(&self, chain: &str, text: &str) -> Option<Misprint> {
        if text.contains(" --to-destination :0") {
            return Some(Misprint::GarblesDnat);
        }
        (!self.prints_marks && kube_proxy::lacks_its_mark(chain, text)).then_some(Misprint::OmitsMarks)
    }

    /// The open section, or a new one. A stray line in the middle of a table is the rest of a
    /// wrapped rule or stands for rules left out, and either would change what the table means.
    fn section(&mut self, number: usize, line: &'a str) -> Result<&mut Section<'a>, ParseError> {
        match (self.interruption.take(), &self.section) {
            (Some((number, line)), Some(section)) if section.shows_a_table() => {
                Err(ParseError::unexpected(number, Expected::Rule, line))
            }
            _ => Ok(self.section.get_or_insert_with(|| Section::new((number, line), std::mem::take(&mut self.origin)))),
        }
    }

    fn close(&mut self, is_committed: bool) -> Result<(), ParseError> {
        let Some(section) = self.section.take() else { return Ok(()) };
        let (number, line) = section.start;
        let mut table = section.finish(is_committed);
        // Until a table's name comes again, this is still the output of one command.
        if let Some(last) = self.tables.last().filter(|_| self.tables.iter().all(|other| other.name != table.name)) {
            table.family = table.family.or(last.family.filter(|_| !last.is_link_layer()));
        }
        let is_rival = |other: &Table| {
            let families_differ = other.family.zip(table.family).is_some_and(|(one, other)| one != other);
            let is_apart = families_differ
                || other.is_link_layer() != table.is_link_layer()
                || other.backend.zip(table.backend).is_some_and(|(one, other)| one != other);
            other.name == table.name && other.extent.max(table.extent) <= Extent::CutOff && !is_apart
        };
        if self.tables.iter().any(is_rival) {
            return Err(ParseError::unexpected(number, Expected::EachTableOnce, line));
        }
        self.tables.push(table);
        Ok(())
    }

    fn comment(&mut self, number: usize, line: &'a str) {
        if let Some(header) = line.strip_prefix("# Generated by ").filter(|header| header.contains("tables")) {
            // iptables-nft 1.8.2 called itself xtables-save for both families.
            let is_early_nft = header.starts_with("xtables");
            let is_nft = is_early_nft
                || header.starts_with("ebtables")
                || header.contains("nf_tables")
                || header.contains("-nft");
            self.origin.backend = Some(if is_nft { Backend::IptablesNft } else { Backend::IptablesLegacy });
            self.origin.family = (!is_early_nft).then(|| command_family(header));
            self.prints_marks = header.contains("legacy") || version(header).is_some_and(|it| it >= vec![1, 8, 8]);
        } else if line.contains("tables-legacy tables present") {
            self.rules.omits_legacy_tables = true;
        } else if let Some((name, _)) = line.strip_prefix("# Table `").and_then(|rest| rest.split_once('\'')) {
            if line.contains("incompatible") && TableId::IPTABLES_NAMES.contains(&name) {
                self.tables.push(unseen_table(name, None, Extent::Unprintable));
            }
        } else {
            self.first_stray.get_or_insert((number, line));
        }
    }
}

fn is_rest_of_rule(line: &str) -> bool {
    Words::new(line).any(|word| ["-j", "-g", "--to-destination"].contains(&word)) && !line.contains("tables")
}

/// From a prompt such as `$ sudo ip6tables -t nat -S`.
pub(super) fn command_origin(line: &str) -> Origin<'_> {
    let mut words = Words::new(line).skip_while(|word| !["-t", "--table"].contains(word));
    Origin {
        table: words.nth(1).filter(|name| TableId::IPTABLES_NAMES.contains(name)),
        family: Some(command_family(line)),
        backend: None,
        is_filtered: line.contains("grep "),
    }
}

fn command_family(command: &str) -> TableFamily {
    match command {
        _ if command.contains("ebtables") => TableFamily::Bridge,
        _ if command.contains("ip6tables") => Family::Ipv6.into(),
        _ => Family::Ipv4.into(),
    }
}

/// From a header such as `iptables-save v1.8.7 on …`.
fn version(header: &str) -> Option<Vec<u32>> {
    header.split(' ').nth(1)?.strip_prefix('v')?.split('.').map(|number| number.parse().ok()).collect()
}
