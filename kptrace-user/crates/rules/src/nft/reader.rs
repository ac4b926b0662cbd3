//! Gathers the lines of `nft list ruleset` into tables, chains and sets.

use std::borrow::Cow;

use model::{
    facts::rules::{Backend, TableFamily, TableId},
    net::Hook,
};
use smol_str::SmolStr;

use super::tokens::{Cursor, tokens};
use crate::{
    BaseChain, Expected, Listed, ParseError, Site, Table,
    iptables::{lines::trim, options::unquote},
};

pub fn read(text: &str) -> Result<(Vec<Table>, Cow<'_, str>), ParseError> {
    if !text.lines().map(trim).any(|line| table_heading(line).is_some() || is_out_of_place(line)) {
        return Ok((Vec::new(), text.into()));
    }
    let (mut tables, mut rest, mut open, mut number) = (Vec::<Table>::new(), String::new(), None::<OpenTable>, 0);
    for whole in text.lines() {
        number += 1;
        let line = trim(whole);
        let unexpected = |expected| ParseError::unexpected(number, expected, line);
        let body = match (&mut open, table_heading(line)) {
            (Some(table), Some(_)) => return Err(table.cut(number - 1)),
            (Some(_), None) => line,
            (None, Some((family, name, body))) => {
                if tables.iter().any(|table| family.is_some() && (table.family, &table.name) == (family, &name)) {
                    return Err(unexpected(Expected::EachTableOnce));
                }
                open = Some(OpenTable { name, family, start: number, ..OpenTable::default() });
                body
            }
            (None, None) if is_out_of_place(line) => return Err(unexpected(Expected::NftTable)),
            (None, None) => {
                rest += whole;
                ""
            }
        };
        rest.push('\n');
        if let Some(table) = &mut open {
            table.read_line(number, body, indentation(whole)).map_err(unexpected)?;
        }
        tables.extend(open.take_if(|table| table.is_closed).and_then(OpenTable::finish));
    }
    open.map_or(Ok((tables, rest.into())), |table| Err(table.cut(number)))
}

/// Its family, its name and the rest of the line. The family is `None` for ARP, which no IP packet meets.
fn table_heading(line: &str) -> Option<(Option<TableFamily>, SmolStr, &str)> {
    let words: Vec<_> = tokens(line.strip_prefix("table ")?).take(3).collect();
    let (family, name, (at, _)) = match words[..] {
        [(_, name), brace @ (_, "{"), ..] => ("ip", name, brace),
        [(_, family), (_, name), brace @ (_, "{")] => (family, name, brace),
        _ => return None,
    };
    let known = TableFamily::ALL.into_iter().find(|known| known.to_string() == family);
    (known.is_some() || family == "arp").then(|| (known, unquote(name).into(), &line["table ".len() + at + 1..]))
}

fn is_out_of_place(line: &str) -> bool {
    let words: Vec<&str> = line.split_whitespace().take(4).collect();
    matches!(
        words[..],
        ["chain" | "set" | "map", _, "{", ..] | ["add", "table" | "chain" | "rule", _, _] | ["type", _, "hook", _]
    ) || line.starts_with("include \"")
}

fn indentation(line: &str) -> usize {
    let margin = line.chars().take_while(|next| next.is_whitespace() || *next == '>');
    margin.map(|next| if next == '\t' { 8 } else { 1 }).sum()
}

#[derive(Default)]
struct OpenTable {
    name: SmolStr,
    family: Option<TableFamily>,
    start: usize,
    listed: Listed,
    base_chains: Vec<BaseChain>,
    is_dormant: bool,
    is_closed: bool,
    block: Option<Block>,
    /// The statement so far, and how many of its braces are open.
    statement: String,
    depth: usize,
}

/// A chain, a set or another object of the table.
struct Block {
    kind: SmolStr,
    name: SmolStr,
    start: usize,
    indentation: usize,
}

impl OpenTable {
    fn cut(&self, line: usize) -> ParseError {
        match &self.block {
            Some(Block { kind, name, start, .. }) => {
                ParseError::Cut { line, start: *start, block: format!("{kind} {name}") }
            }
            None => ParseError::Cut { line, start: self.start, block: format!("table {}", self.name) },
        }
    }

    fn read_line(&mut self, number: usize, line: &str, indentation: usize) -> Result<(), Expected> {
        let is_wrapped = self.block.as_ref().is_some_and(|block| indentation < block.indentation);
        if is_wrapped && !line.is_empty() && !line.starts_with(['}', '#'])
            || line.starts_with(['…', '['])
            || line.starts_with("..")
        {
            return Err(if self.block.is_some() { Expected::NftRule } else { Expected::NftChain });
        }
        let (mut end, mut handle, mut words) = (usize::MAX, None, tokens(line).peekable());
        while let Some((at, word)) = words.next() {
            match word {
                _ if word.starts_with('#') => match word.strip_prefix("# handle ") {
                    Some(number) => handle = number.parse().ok(),
                    // Before 1.0.6, nft printed so an iptables extension that it could not put into its own words.
                    None if !self.statement.is_empty() && self.is_of_iptables() => {
                        self.statement += &format!(" unknown {word}")
                    }
                    None => {}
                },
                "{" if self.block.is_none() => self.open_block(number, indentation)?,
                "}" if self.depth == 0 => {
                    self.end_statement(None)?;
                    self.is_closed = self.block.take().is_none();
                }
                ";" if self.depth == 0 => self.end_statement(None)?,
                _ => {
                    self.depth = self.depth + usize::from(word == "{") - usize::from(word == "}");
                    self.statement.extend((at != end && !self.statement.is_empty()).then_some(' '));
                    self.statement += word;
                    end = at + word.len();
                    while word == "counter" && words.next_if(|(_, next)| ["packets", "bytes"].contains(next)).is_some()
                    {
                        end = words.next().map_or(end, |(at, number)| at + number.len());
                    }
                }
            }
        }
        match self.statement.strip_suffix('\\') {
            Some(continued) => self.statement.truncate(continued.trim_end().len()),
            None if self.depth == 0 => self.end_statement(handle)?,
            None => {}
        }
        Ok(())
    }

    fn is_of_iptables(&self) -> bool {
        TableId::IPTABLES_NAMES.contains(&self.name.as_str())
            && self.base_chains.iter().all(|base| Hook::ALL.iter().any(|hook| hook.name() == base.name))
            && self.family != Some(TableFamily::Inet)
    }

    fn open_block(&mut self, start: usize, indentation: usize) -> Result<(), Expected> {
        let heading = std::mem::take(&mut self.statement);
        let words: Vec<&str> = tokens(&heading).map(|(_, word)| word).collect();
        let ([kind, name] | [kind @ "ct", _, name]) = words[..] else { return Err(Expected::NftChain) };
        let name: SmolStr = unquote(name).into();
        match kind {
            "chain" => _ = self.listed.chain_mut(&name),
            "set" | "map" => _ = self.listed.sets.entry(name.clone()).or_default(),
            _ => {}
        }
        self.block = Some(Block { kind: kind.into(), name, start, indentation });
        Ok(())
    }

    fn end_statement(&mut self, handle: Option<u64>) -> Result<(), Expected> {
        let text = std::mem::take(&mut self.statement);
        let (first, rest) = text.split_once(' ').unwrap_or((&text, ""));
        let Some(Block { kind, name, .. }) = &self.block else {
            self.is_dormant |= first == "flags" && rest.contains("dormant");
            return ["", "comment", "flags", "define"].contains(&first).then_some(()).ok_or(Expected::NftChain);
        };
        match (kind.as_str(), first, self.listed.sets.get_mut(name)) {
            ("chain", "" | "comment" | "flags" | "define", _) => {}
            ("chain", "chain" | "set" | "map", _) | ("set" | "map", "chain" | "set" | "map", _) => {
                return Err(Expected::NftRule);
            }
            ("chain", "type", _) => {
                self.base_chains.push(base_chain(name, rest, self.family).ok_or(Expected::NftHook)?)
            }
            ("chain", "policy", _) => {
                let base = self.base_chains.last_mut().filter(|base| base.name == *name).ok_or(Expected::NftHook)?;
                base.drops_by_policy = rest == "drop";
            }
            ("chain", "include", _) => self.listed.chain_mut(name).is_whole = false,
            ("chain", ..) => self.listed.chain_mut(name).rules.push((handle, text.as_str().into())),
            ("set" | "map", "elements", Some(set)) => {
                let inside = rest.trim_start_matches(['=', ' ']);
                set.elements = inside.strip_prefix('{').and_then(|it| it.strip_suffix('}')).unwrap_or(inside).into();
            }
            ("set" | "map", "flags" | "timeout", Some(set)) => {
                set.is_dynamic |= rest.contains("dynamic");
                set.has_timeouts |= text.contains("timeout");
            }
            _ => {}
        }
        Ok(())
    }

    fn finish(mut self) -> Option<Table> {
        self.base_chains.retain(|_| !self.is_dormant);
        let is_translated = self.is_of_iptables();
        let mut table =
            Table::new(&self.name, Some(self.family?), Some(Backend::Nftables), self.base_chains, self.listed);
        table.is_translated = is_translated;
        Some(table)
    }
}

/// `text` is what follows `type`: `filter hook ingress device "eth0" priority filter - 10`.
fn base_chain(name: &SmolStr, text: &str, family: Option<TableFamily>) -> Option<BaseChain> {
    let mut cursor = Cursor::new(text);
    let is_nat = cursor.take() == "nat";
    let site = match cursor.eat("hook").then(|| cursor.take())? {
        "ingress" => Site::Ingress,
        "egress" => Site::Egress,
        name => Site::Hook(Hook::ALL.into_iter().find(|hook| hook.name().eq_ignore_ascii_case(name))?),
    };
    let devices = match cursor.eat_any(&["device", "devices"]) {
        Some("device") => vec![cursor.take()],
        Some(_) => cursor.eat("=").then(|| cursor.take_block())?,
        None => Vec::new(),
    };
    let devices = devices.into_iter().filter(|word| ![",", "}"].contains(word)).map(|word| unquote(word).into());
    let named = cursor.eat("priority").then(|| cursor.take())?;
    let priority = match (named, family == Some(TableFamily::Bridge)) {
        ("raw", _) | ("dstnat", true) => -300,
        ("filter", true) => -200,
        ("mangle", _) => -150,
        ("dstnat", _) => -100,
        ("filter", _) => 0,
        ("security", _) => 50,
        ("out", _) | ("srcnat", false) => 100,
        ("srcnat", _) => 300,
        (number, _) => number.parse().ok()?,
    };
    let offset = if cursor.peek().is_empty() { 0 } else { [cursor.take(), cursor.take()].concat().parse().ok()? };
    let priority = i32::checked_add(priority, offset)?;
    Some(BaseChain { name: name.clone(), site, priority, is_nat, devices: devices.collect(), drops_by_policy: false })
}
