//! Has the node's own tools print rules, where their words would be more familiar than kptrace's.

use std::{collections::HashMap, io};

use model::{
    facts::rules::{Backend, ChainId, Excerpt},
    text,
};
use rules::{iptables, owner::kube_proxy};

use super::{nft, tools, xtables::UNPRINTED};
use crate::netlink::Socket;

const MAX_LISTINGS: usize = 64;

#[derive(Default)]
pub struct Printer {
    generation: u32,
    /// Empty for a chain that could not be listed.
    listings: HashMap<ChainId, String>,
    /// Once a tool has taken too long, none is run again.
    has_given_up: bool,
}

impl Printer {
    /// `texts` are kptrace's own, of this generation. For iptables they are the tool's already, unless they lack
    /// some options.
    pub fn improve(&mut self, excerpt: &Excerpt, texts: &mut [(usize, String)], generation: u32) {
        let (chain, is_native) = (&excerpt.chain, excerpt.chain.table.backend == Backend::Nftables);
        // nft reads the whole table to list one chain, and kube-proxy's may be large.
        let is_worth_it = |text: &str| match iptables::is_rule(text) {
            true => !is_native && text.contains(UNPRINTED),
            false => is_native && chain.table.name != kube_proxy::TABLE,
        };
        let is_rule = |position| excerpt.rules.iter().find(|(at, _)| *at == position).map(|(_, rule)| rule);
        for (position, text) in texts.iter_mut().filter(|(_, text)| is_worth_it(text)) {
            let Some(rule) = is_rule(*position) else { continue };
            let listing = self.listing(chain, generation);
            let printed = match is_native {
                true => rule.handle.and_then(|handle| nft_rule(listing, handle)),
                false => listing
                    .lines()
                    .filter(|line| iptables::is_rule(line))
                    .nth(*position - 1)
                    .filter(|it| is_same_rule(it, text)),
            };
            if let Some(printed) = printed {
                *text = printed.into();
            }
        }
    }

    fn listing(&mut self, chain: &ChainId, generation: u32) -> &str {
        // A legacy table has no generation. What its listing holds is compared with the kernel's rule.
        if std::mem::replace(&mut self.generation, generation) != generation || self.listings.len() == MAX_LISTINGS {
            self.listings.clear();
        }
        self.listings.entry(chain.clone()).or_insert_with(|| {
            let listed = if self.has_given_up { Ok(String::new()) } else { list(chain) };
            self.has_given_up |= listed.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut);
            let listed = listed.inspect_err(|error| log::info!("{error}")).ok();
            listed.filter(|_| nft::generation(&mut Socket::new()).ok() == Some(generation)).unwrap_or_default()
        })
    }
}

fn list(ChainId { table, name }: &ChainId) -> io::Result<String> {
    match table.family.ip_family() {
        _ if !text::is_plain_name(&table.name) || !text::is_plain_name(name) => {
            Err(io::Error::other("a tool would read the chain's name as a command"))
        }
        Some(family) if table.backend == Backend::IptablesNft => {
            tools::run(&table.backend.program(family), &["-t", &table.name, "-S", name])
        }
        // `-S` would take iptables' lock, for which kube-proxy would then wait.
        Some(family) if table.backend == Backend::IptablesLegacy => {
            let all = tools::run(&format!("{}-save", table.backend.program(family)), &["-t", &table.name])?;
            Ok(all
                .lines()
                .filter(|line| line.starts_with(&format!("-A {name} ")))
                .flat_map(|line| [line, "\n"])
                .collect())
        }
        _ => tools::run(
            "nft",
            &["--handle", "--terse", "--stateless", "list", "chain", &table.family.to_string(), &table.name, name],
        ),
    }
}

/// Whether a tool's text has all that the kernel's has. An old one may silently leave a match out.
fn is_same_rule(printed: &str, own: &str) -> bool {
    let mut words = printed.split(' ');
    own.replace(UNPRINTED, "").split(' ').all(|word| words.any(|other| other == word))
}

/// Chains and sets have handles too, on lines that open a block.
fn nft_rule(listing: &str, handle: u64) -> Option<&str> {
    let suffix = format!(" # handle {handle}");
    listing.lines().find_map(|line| line.strip_suffix(&suffix).filter(|rule| rule.starts_with("\t\t"))).map(str::trim)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tools_text_is_taken_only_if_it_has_every_match() {
        let own = "-A X -m mark --mark 0x1 -m time --… -j DROP";
        assert!(is_same_rule("-A X -m mark --mark 0x1 -m time --timestart 22:00:00 -j DROP", own));
        assert!(!is_same_rule("-A X -m time --timestart 22:00:00 -j DROP", own));
    }
}
