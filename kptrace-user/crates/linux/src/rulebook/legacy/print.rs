//! Prints a legacy table's rules as `iptables-save` does.

use std::{collections::HashMap, fmt::Write};

use model::{facts::rules::TableId, net::Family};
use rules::{Listed, Table, iptables, rule::Type};

use super::entries::{Entry, Place, Target};
use crate::rulebook::xtables::{self, not};

pub fn table(id: &TableId, entries: &[Entry]) -> Table {
    // A jump leads to the first entry after a chain's name.
    let starts =
        entries.iter().filter(|entry| entry.place == Place::Name).map(|entry| (entry.end, entry.chain.as_str()));
    let (starts, mut listed): (HashMap<_, _>, _) = (starts.collect(), Listed::default());
    for entry in entries {
        let chain = listed.chain_mut(&entry.chain);
        if let Place::Rule(_) = entry.place {
            let text = rule(id, entry, &starts)
                .unwrap_or_else(|| format!("-A {}{} -j NFQUEUE", entry.chain, xtables::UNPRINTED));
            chain.rules.push((None, text.into()));
        }
    }
    let policies: Vec<_> = entries.iter().filter(|entry| entry.place == Place::Policy && entry.stops()).collect();
    let mut bases =
        iptables::base_chains(&id.name, Some(id.family), |hook| policies.iter().any(|it| it.chain == hook.name()));
    bases.retain(|base| listed.has_chain(&base.name));
    Table::new(&id.name, Some(id.family), Some(id.backend), bases, listed)
}

fn rule(id: &TableId, entry: &Entry, starts: &HashMap<usize, &str>) -> Option<String> {
    let (is_ipv4, head) = (id.family.ip_family() == Some(Family::Ipv4), entry.head);
    let size = if is_ipv4 { 4 } else { 16 };
    let (address, name) = (
        |index: usize| head.get(index * size..)?.get(..size),
        |index: usize| head.get(4 * size + 16 * index..)?.get(..16),
    );
    let tail = head.get(4 * size + 64..)?;
    let (protocol, [flags, inverted]) =
        (u16::from_ne_bytes(*tail.first_chunk()?), *tail.get(if is_ipv4 { 2 } else { 3 }..)?.first_chunk()?);
    let network = |index| match address(index + 2)?.iter().any(|byte| *byte != 0) {
        true => xtables::network(address(index)?, address(index + 2)?),
        false => Some(String::new()),
    };
    let protocol = match Type::Protocol.name(protocol.into()) {
        _ if protocol == 0 => String::new(),
        name => name.map_or(protocol.to_string(), Into::into),
    };
    let everything = if is_ipv4 { "0.0.0.0/0" } else { "::/0" };
    let options = [
        ("-s", 8, network(0)?, everything),
        ("-d", 16, network(1)?, everything),
        ("-i", 1, xtables::device(name(0)?, name(2)?), "+"),
        ("-o", 2, xtables::device(name(1)?, name(3)?), "+"),
        ("-p", 64, protocol, "all"),
    ];
    let mut text = format!("-A {}", entry.chain);
    for (option, bit, value, anything) in
        options.into_iter().filter(|(_, bit, value, _)| !value.is_empty() || inverted & bit != 0)
    {
        _ = write!(text, "{} {option} {}", not(inverted & bit != 0), if value.is_empty() { anything } else { &value });
    }
    text.extend((is_ipv4 && flags & 1 != 0).then(|| format!("{} -f", not(inverted & 32 != 0))));
    text.extend(entry.matches()?.iter().map(|extension| extension.match_text(id.family)));
    let jump = if flags & if is_ipv4 { 2 } else { 4 } == 0 { "-j" } else { "-g" };
    text += &match &entry.target {
        Target::Extension(extension) => extension.target_text(id.family),
        Target::Verdict(verdict) => format!(" -j {verdict}"),
        Target::Offset(next) if *next == entry.end && !starts.contains_key(next) => String::new(),
        Target::Offset(start) => format!(" {jump} {}", starts.get(start)?),
    };
    Some(text)
}
