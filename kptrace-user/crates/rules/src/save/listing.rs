//! Recognises the two things that people most often paste in place of a dump.

use model::facts::rules::{Action, Rule};

use super::{
    ParseError,
    lines::lines,
    options::{network, port_range, protocol},
    summary::{action, dnat},
};

/// What `text` is, if it is the output of `iptables -L` or `nft list ruleset`.
pub fn recognise(text: &str) -> Option<ParseError> {
    let line = lines(text).find(|(_, line, _)| is_chain_heading(line) || listed_rule(line).is_some());
    if let Some((line, ..)) = line {
        let rules = lines(text).filter_map(|(_, line, _)| listed_rule(line)).collect();
        return Some(ParseError::Listing { line, rules });
    }
    lines(text).find(|(_, line, _)| is_nftables(line)).map(|(line, ..)| ParseError::Nftables { line })
}

fn is_chain_heading(line: &str) -> bool {
    line.starts_with("Chain ") && (line.contains(" (policy ") || line.ends_with(" references)"))
}

fn is_nftables(line: &str) -> bool {
    let words: Vec<&str> = line.split_whitespace().take(4).collect();
    matches!(
        words[..],
        ["table", _, _, "{"] | ["table" | "chain", _, "{", ..] | ["add", "table" | "chain" | "rule", _, _]
    ) || line.starts_with(r#"{"nftables":"#)
}

/// `[num] [pkts bytes] target prot opt [in out] source destination details`. ip6tables may leave
/// `opt` blank, and a rule need not have a target.
fn listed_rule(line: &str) -> Option<Rule> {
    let (before, comment, after) = match line.split_once("/* ").and_then(|(a, b)| Some((a, b.rsplit_once(" */")?))) {
        Some((before, (comment, after))) => (before, Some(comment), after),
        None => (line, None, ""),
    };
    let words: Vec<&str> = before.split_whitespace().chain(after.split_whitespace()).collect();
    let is_address = |word: &&str| *word == "anywhere" || network(word.trim_start_matches('!')).is_some();
    let protocol_at = match words.iter().take(6).position(|word| *word == "--") {
        Some(flags) => flags.checked_sub(1)?,
        None => words.iter().take(5).position(|word| ["all", "tcp", "udp"].contains(word))?,
    };
    let columns = &words[protocol_at + 1..];
    let source_at = columns.iter().take(4).position(is_address)?;
    let destination = columns.get(source_at + 1).filter(|word| columns[0] == "--" || is_address(word))?;
    let target = words[..protocol_at].last().filter(|word| !word.starts_with(|first: char| first.is_ascii_digit()));
    let mut rule = Rule {
        comment: comment.map(Into::into),
        protocol: protocol(words[protocol_at]).filter(|number| *number != 0),
        destination: network(destination).filter(|network| network.prefix_len() > 0),
        action: target.map_or(Action::Other, |target| action(target)),
        ..Rule::default()
    };
    for pair in columns[source_at + 1..].windows(2) {
        match (pair[0], pair[1].split_once(':')) {
            ("dports", _) => rule.ports.extend(pair[1].split(',').filter_map(port_range)),
            (_, Some(("dpt" | "dpts", ports))) => rule.ports.extend(port_range(ports)),
            (_, Some(("to", to))) if rule.action == Action::Dnat(None) => rule.action = dnat(to),
            _ => {}
        }
    }
    Some(rule)
}
