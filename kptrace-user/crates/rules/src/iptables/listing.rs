//! Reads the output of `iptables -L`, by putting each rule into the words of `iptables-save`.

use std::fmt::Write;

use super::{
    lines::{Line, lines},
    options::network,
    parse_rule,
    reader::command_origin,
    section::{Origin, Section},
};
use crate::{Expected, ParseError, Table};

/// `None` if it is no listing. Only `-v` shows a rule's devices, so any other listing is an error.
pub fn read(text: &str) -> Option<Result<Vec<Table>, ParseError>> {
    let (line, ..) = lines(text).find(|(_, line, _)| heading(line).is_some() || rule("", line).is_some())?;
    let has = |is_it: fn(&str) -> bool| lines(text).any(|(_, line, _)| is_it(line));
    let is_verbose = has(|line| is_column_names(line) && line.contains(" out ")) && !has(|line| line.contains("grep "));
    if is_verbose && has(|line| heading(line).is_some_and(|(_, policy)| policy.is_some())) {
        return Some(tables(text));
    }
    let rules = lines(text).filter_map(|(_, line, _)| rule("-", line)).map(|it| parse_rule(&it, false).summary());
    Some(Err(ParseError::Listing { line, rules: rules.collect() }))
}

fn tables(text: &str) -> Result<Vec<Table>, ParseError> {
    let (mut tables, mut section, mut origin) = (Vec::new(), None::<Section>, Origin::default());
    let (mut chain, mut is_past_built_ins, mut stray) = ("", false, None);
    for (number, line, _) in lines(text).filter(|(.., kind)| !matches!(kind, Line::Set | Line::Comment)) {
        let unexpected = |(number, line), expected| ParseError::unexpected(number, expected, line);
        if line.contains("tables") && heading(line).is_none() && rule(chain, line).is_none() {
            tables.extend(section.take().map(Section::finish_listing));
            (origin, stray) = (command_origin(line), None);
        } else if let Some((name, policy)) = heading(line) {
            if let Some(stray) = stray.take() {
                return Err(unexpected(stray, Expected::Rule));
            }
            let is_next_table =
                |open: &mut Section| policy.is_some() && (is_past_built_ins || !open.is_next_hook(name));
            tables.extend(section.take_if(is_next_table).map(Section::finish_listing));
            let open = section.get_or_insert_with(|| Section::new((number, line), std::mem::take(&mut origin)));
            let declared = match policy {
                Some(policy) => open.set_policy(name, policy),
                None => open.declare(name, "-"),
            };
            declared.ok_or_else(|| unexpected((number, line), Expected::Policy))?;
            (chain, is_past_built_ins) = (name, policy.is_none());
        } else if let Some(open) = section.as_mut().filter(|_| !is_column_names(line)) {
            match (rule(chain, line), stray) {
                (Some(_), Some(stray)) => return Err(unexpected(stray, Expected::Rule)),
                (Some(rule), None) => open.append(chain, &rule),
                (None, _) => stray = stray.or(Some((number, line))),
            }
        }
    }
    tables.extend(section.map(Section::finish_listing));
    Ok(tables)
}

/// A chain's name, and its policy if it is built in.
fn heading(line: &str) -> Option<(&str, Option<&str>)> {
    let (name, rest) = line.strip_prefix("Chain ")?.split_once(" (")?;
    match rest.strip_prefix("policy ") {
        Some(policy) => Some((name, policy.split([' ', ')']).next())),
        None => rest.ends_with(" references)").then_some((name, None)),
    }
}

fn is_column_names(line: &str) -> bool {
    line.contains("target") && line.contains(" prot ") && line.ends_with("destination")
}

/// `[num] [pkts bytes] target prot opt [in out] source destination details`. ip6tables may leave
/// `opt` blank, and a rule need not have a target.
fn rule(chain: &str, line: &str) -> Option<String> {
    let mut parts = line.split("/* ");
    let before = parts.next()?;
    let commented: Vec<_> = parts.map(|part| part.split_once(" */").unwrap_or((part, ""))).collect();
    let comment = commented.first().map(|(comment, _)| *comment);
    let words: Vec<&str> =
        [before].into_iter().chain(commented.iter().map(|(_, after)| *after)).flat_map(str::split_whitespace).collect();
    let is_address = |word: &&str| *word == "anywhere" || network(word.trim_start_matches('!')).is_some();
    let is_flags = |word: &&str| ["--", "-f", "!f"].contains(word);
    let protocol_at = match words.iter().take(6).position(is_flags) {
        Some(flags) => flags.checked_sub(1)?,
        None => words.iter().take(5).position(|word| ["all", "tcp", "udp", "icmpv6", "ipv6-icmp"].contains(word))?,
    };
    let flags = words.get(protocol_at + 1).copied().filter(is_flags);
    let columns = &words[protocol_at + 1 + usize::from(flags.is_some())..];
    let source_at = columns.iter().take(3).position(is_address).or(flags.map(|_| 2))?;
    let destination = columns.get(source_at + 1).filter(|word| flags.is_some() || is_address(word))?;
    let target = words[..protocol_at].last().filter(|word| !word.starts_with(|first: char| first.is_ascii_digit()));

    let mut text = format!("-A {chain}");
    let devices = ["-i", "-o"].into_iter().zip(&columns[..source_at]);
    let addresses = [("-s", &columns[source_at]), ("-d", destination), ("-p", &words[protocol_at])];
    for (name, value) in addresses.into_iter().chain(devices) {
        if !["*", "any", "anywhere", "0.0.0.0/0", "::/0", "all", "0"].contains(value) {
            push(&mut text, false, name, value);
        }
    }
    text.extend((flags == Some("-f")).then_some(" -f"));
    text.extend(
        comment.map(|it| format!(" -m comment --comment \"{}\"", it.replace('\\', "\\\\").replace('"', "\\\""))),
    );
    let details = &columns[source_at + 2..];
    let of_target = add_details(&mut text, details);
    let jump = if details.contains(&"[goto]") { "-g" } else { "-j" };
    text.extend(target.map(|target| format!(" {jump} {target}{of_target}")));
    Some(text)
}

/// A `!` may stand before the option or in its value.
fn push(text: &mut String, is_negated: bool, name: &str, value: &str) {
    let not = if is_negated || value.starts_with('!') { " !" } else { "" };
    _ = write!(text, "{not} {name} {}", value.trim_start_matches('!'));
}

/// Adds the matches, and returns the target's options.
fn add_details<'w>(text: &mut String, mut words: Words<'w>) -> String {
    let (mut of_target, mut is_lost) = (String::new(), false);
    // What logs is printed last, and has no effect.
    while words.first().is_some_and(|word| !["LOG", "nflog-prefix", "nflog-group"].contains(word)) {
        let is_negated = words[0] == "!" && words.len() > 1;
        words = &words[usize::from(is_negated)..];
        if let Some((name, value, rest)) = target_option(words) {
            _ = write!(of_target, " --{name} {value}");
            words = rest;
        } else if let Some((module, option, rest)) = match_option(words).filter(|_| !is_lost) {
            if let Some((name, value)) = option {
                _ = write!(text, " -m {module}");
                push(text, is_negated, &format!("--{name}"), &value);
            }
            words = rest;
        } else {
            // Where this match ends is not known, so the words after it could be misread as another.
            text.extend(
                (!std::mem::replace(&mut is_lost, true)).then(|| format!(" -m {} --…", words[0].replace('"', ""))),
            );
            words = &words[1..];
        }
    }
    of_target
}

/// Its name and its value, as `iptables-save` would print them.
type SavedOption<'w> = (&'w str, String);

type Words<'w> = &'w [&'w str];

/// Its name and value, and the words after it.
fn target_option<'w>(words: Words<'w>) -> Option<(String, &'w str, Words<'w>)> {
    Some(match words {
        ["CT", "notrack", rest @ ..] | ["NOTRACK", rest @ ..] => ("notrack".into(), "", rest),
        ["MARK", "xset", mark, rest @ ..] => ("set-xmark".into(), mark, rest),
        ["MARK", operator, mark, rest @ ..] => (format!("{operator}-mark"), mark, rest),
        ["reject-with", answer, rest @ ..] => ("reject-with".into(), answer, rest),
        ["redir", "ports", ports, rest @ ..] => ("to-ports".into(), ports, rest),
        [word, rest @ ..] => ("to".into(), word.strip_prefix("to:")?, rest),
        [] => return None,
    })
}

/// Its module, its name and value unless the words ask nothing, and the words after it.
fn match_option<'w>(words: Words<'w>) -> Option<(&'w str, Option<SavedOption<'w>>, Words<'w>)> {
    const ASKING_NOTHING: [&str; 9] =
        ["tcp", "udp", "[goto]", "random-fully", "random", "persistent", "CT", "ADDRTYPE", "match"];
    let (module, name, value, rest): (_, _, String, _) = match (words, words.first()?.split_once(':')) {
        ([word, rest @ ..], _) if ASKING_NOTHING.contains(word) => return Some(("", None, rest)),
        ([_, rest @ ..], Some(("dpt" | "dpts", ports))) => ("tcp", "dport", ports.into(), rest),
        ([_, rest @ ..], Some(("spt" | "spts", ports))) => ("tcp", "sport", ports.into(), rest),
        ([_, rest @ ..], Some(("flags", flags))) => ("tcp", "tcp-flags", flags.replace('/', " "), rest),
        (["multiport", name, "!", ports, rest @ ..], _) => ("multiport", *name, format!("!{ports}"), rest),
        (["multiport", name, ports, rest @ ..], _) => ("multiport", *name, (*ports).into(), rest),
        ([name @ ("ctstate" | "state"), states, rest @ ..], _)
            if !rest.iter().any(|word| word.starts_with("ctorig")) =>
        {
            ("conntrack", *name, (*states).into(), rest)
        }
        ([module @ ("mark" | "connmark"), "match", "!", mark, rest @ ..], _) => {
            (*module, "mark", format!("!{mark}"), rest)
        }
        ([module @ ("mark" | "connmark"), "match", mark, rest @ ..], _) => (*module, "mark", (*mark).into(), rest),
        ([name @ ("dst-type" | "src-type"), kind, rest @ ..], _)
            if !rest.iter().any(|word| word.starts_with("limit-")) =>
        {
            ("addrtype", *name, (*kind).into(), rest)
        }
        (["match-set", name, sides, rest @ ..], _) => ("set", "match-set", format!("{name} {sides}"), rest),
        (["statistic", "mode", "random", "probability", share, rest @ ..], _) => {
            ("statistic", "probability", (*share).into(), rest)
        }
        (["nfacct-name", name, rest @ ..], _) => ("nfacct", "nfacct-name", (*name).into(), rest),
        (["limit:", "avg", rate, "burst", _, rest @ ..], _) => ("limit", "limit", (*rate).into(), rest),
        (["recent:", command, rest @ ..], _) => {
            let end = rest.iter().position(|word| *word == "mask:")? + 2;
            ("recent", if *command == "SET" { "set" } else { "rcheck" }, String::new(), rest.get(end..)?)
        }
        _ => return None,
    };
    Some((module, Some((name, value)), rest))
}
