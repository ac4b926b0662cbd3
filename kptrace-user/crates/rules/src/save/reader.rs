//! Gathers lines into tables.

use model::{
    facts::rules::{Backend, TableId},
    net::Family,
};

use super::{
    Dump, Expected, Extent, ParseError, Table,
    lines::{Line, lines},
    listing,
    options::Words,
    section::{Origin, Section},
};

pub fn read(text: &str) -> Result<Dump, ParseError> {
    let mut reader = Reader::default();
    for (number, line, kind) in lines(text) {
        reader.take(number, line, kind)?;
    }
    reader.close(false)?;
    match reader.first_stray {
        Some((number, line)) if reader.dump.tables.is_empty() => {
            Err(listing::recognise(text).unwrap_or_else(|| ParseError::unexpected(number, Expected::Dump, line)))
        }
        _ => Ok(reader.dump),
    }
}

#[derive(Default)]
struct Reader<'a> {
    dump: Dump,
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
                if !TableId::IPTABLES_NAMES.contains(&name) {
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
            Line::Rule { chain, text } => self.section(number, line)?.append(chain, text),
            Line::Commit if self.section.is_some() => {
                self.section(number, line)?;
                self.close(true)?;
            }
            Line::Set if self.dump.sets.read(line) => {}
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
        if self.dump.tables.iter().all(|other| other.name != table.name) {
            table.family = table.family.or(self.dump.tables.last().and_then(|last| last.family));
        }
        let is_rival = |other: &Table| {
            let families_differ = other.family.zip(table.family).is_some_and(|(one, other)| one != other);
            other.name == table.name && other.extent.max(table.extent) <= Extent::CutOff && !families_differ
        };
        if self.dump.tables.iter().any(is_rival) {
            return Err(ParseError::unexpected(number, Expected::EachTableOnce, line));
        }
        self.dump.tables.push(table);
        Ok(())
    }

    fn comment(&mut self, number: usize, line: &'a str) {
        if let Some(header) = line.strip_prefix("# Generated by ").filter(|header| header.contains("tables")) {
            // iptables-nft 1.8.2 called itself xtables-save for both families.
            let is_early_nft = header.starts_with("xtables");
            let is_nft = is_early_nft || header.contains("nf_tables") || header.contains("-nft");
            self.origin.backend = Some(if is_nft { Backend::IptablesNft } else { Backend::IptablesLegacy });
            self.origin.family = (!is_early_nft).then(|| command_family(header));
        } else if line.contains("tables-legacy tables present") {
            self.dump.omits_legacy_tables = true;
        } else if let Some((name, _)) = line.strip_prefix("# Table `").and_then(|rest| rest.split_once('\'')) {
            if line.contains("incompatible") && TableId::IPTABLES_NAMES.contains(&name) {
                self.dump.tables.push(Table::empty(name, Extent::Unprintable));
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
fn command_origin(line: &str) -> Origin<'_> {
    let mut words = Words::new(line).skip_while(|word| !["-t", "--table"].contains(word));
    Origin {
        table: words.nth(1).filter(|name| TableId::IPTABLES_NAMES.contains(name)),
        family: Some(command_family(line)),
        backend: None,
        is_filtered: line.contains("grep "),
    }
}

fn command_family(command: &str) -> Family {
    if command.contains("ip6tables") { Family::Ipv6 } else { Family::Ipv4 }
}
