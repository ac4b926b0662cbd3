//! Runs the node's own `iptables-save` and `nft`, the only programs that kptrace ever starts for rules.

use std::{
    collections::HashMap,
    env, io,
    process::{Command, Stdio},
};

use super::save;
use crate::{
    facts::rules::{Backend, Excerpt, TableId},
    net::Family,
    text,
};

/// The name under which this node has a backend's `iptables`: the plain one, if that is it.
pub fn iptables(backend: Backend, family: Family) -> String {
    let plain = if family == Family::Ipv4 { "iptables" } else { "ip6tables" };
    match run(plain, &["--version"]) {
        Ok(version) if version.contains("nf_tables") == (backend == Backend::IptablesNft) => plain.into(),
        _ => backend.program(family),
    }
}

pub fn save(backend: Backend, family: Family, arguments: &[&str]) -> io::Result<String> {
    run(&format!("{}-save", backend.program(family)), arguments).or_else(|error| match error.kind() {
        // Before 1.8 there was one backend, with no suffix.
        io::ErrorKind::NotFound => run(&format!("{}-save", iptables(backend, family)), arguments),
        _ => Err(error),
    })
}

pub fn run(program: &str, arguments: &[&str]) -> io::Result<String> {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    path.push(":/usr/sbin:/sbin");
    let output = Command::new(program).args(arguments).env("PATH", path).stdin(Stdio::null()).output();
    let output = output.map_err(|error| io::Error::new(error.kind(), format!("cannot run {program}: {error}")))?;
    if !output.status.success() {
        return Err(io::Error::other(format!("{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Prints rules of the kernel's nftables, and keeps each table's listing for as long as it is true.
#[derive(Default)]
pub struct Printer {
    generation: Option<u32>,
    saves: HashMap<TableId, save::Dump>,
    listings: HashMap<TableId, String>,
}

impl Printer {
    pub(super) fn print(
        &mut self,
        excerpt: &Excerpt,
        drops_by_policy: bool,
        generation: Option<u32>,
    ) -> io::Result<Vec<(usize, String)>> {
        if generation != self.generation {
            *self = Self { generation, ..Self::default() };
        }
        let (table, chain) = (&excerpt.chain.table, &excerpt.chain.name);
        let mut texts: Vec<_> = match table.family.ip_family().filter(|_| table.backend != Backend::Nftables) {
            Some(family) => {
                if !self.saves.contains_key(table) {
                    let dump =
                        save::parse(&save(table.backend, family, &["-t", &table.name])?).map_err(io::Error::other)?;
                    self.saves.insert(table.clone(), dump);
                }
                let lines = self.saves[table].rule_texts(&table.name, chain);
                excerpt
                    .rules
                    .iter()
                    .filter_map(|(position, _)| Some((*position, lines.get(position - 1)?.to_string())))
                    .collect()
            }
            None => {
                let listing = self.listing(table)?;
                let text = |handle| nft_rule(listing, handle).map(String::from);
                excerpt.rules.iter().filter_map(|(position, rule)| Some((*position, text(rule.handle?)?))).collect()
            }
        };
        if excerpt.rule().is_none() && drops_by_policy {
            texts.push((
                excerpt.position,
                if table.backend == Backend::Nftables { "policy drop".into() } else { format!("-P {chain} DROP") },
            ));
        }
        Ok(texts)
    }

    fn listing(&mut self, table: &TableId) -> io::Result<&str> {
        if !text::is_plain_name(&table.name) {
            return Err(io::Error::other("nft would read the table's name as a command"));
        }
        if !self.listings.contains_key(table) {
            let listing = run(
                "nft",
                &["--handle", "--terse", "--stateless", "list", "table", &table.family.to_string(), &table.name],
            )?;
            self.listings.insert(table.clone(), listing);
        }
        Ok(&self.listings[table])
    }
}

/// Chains and sets have handles too, on lines that open a block.
fn nft_rule(listing: &str, handle: u64) -> Option<&str> {
    let suffix = format!(" # handle {handle}");
    listing.lines().find_map(|line| line.strip_suffix(&suffix).filter(|rule| rule.starts_with("\t\t"))).map(str::trim)
}
