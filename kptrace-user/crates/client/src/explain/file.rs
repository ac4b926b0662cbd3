//! Reads the files of `--rules`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use model::{facts::rules::Rule, net::Protocol, text};
use rules::{Expected, Extent, ParseError, Ruleset};

use super::Fragment;

/// Several times the dump of a node with 200,000 rules.
const MAX_MEBIBYTES: u64 = 256;
pub const HOW_TO_SAVE: &str = "sudo iptables-save > rules.txt";

pub enum Saved {
    Dump(Ruleset),
    Fragment(Fragment),
}

pub fn read(paths: &[PathBuf], protocol: Protocol, port: u16) -> Result<Saved> {
    let name =
        |path: &PathBuf| if path == Path::new("-") { "standard input".into() } else { path.display().to_string() };
    let (mut dump, all) = (Ruleset::default(), text::list(paths.iter().map(name)));
    let fragment = |rules: &[Rule], what: &str| {
        Fragment::find(rules, protocol, port).map(Saved::Fragment).with_context(|| {
            format!("{all} holds {what}, in which no Service has port {port}; save all of the rules on the node with `{HOW_TO_SAVE}`")
        })
    };
    for path in paths {
        match rules::parse(&host::read_file(path, MAX_MEBIBYTES)?) {
            Err(ParseError::Listing { rules, .. }) if paths.len() == 1 => {
                return fragment(&rules, "the output of `iptables -L`");
            }
            parsed => parsed.and_then(|parsed| dump.add(parsed)).map_err(|error| anyhow!("{}, {error}", name(path)))?,
        }
    }
    let legacy = if dump.omits_legacy_tables { "; its warning says to use `iptables-legacy-save`" } else { "" };
    ensure!(!dump.tables.is_empty(), "{all} has no rules, but expected {}{legacy}", Expected::Dump);
    if dump.tables.iter().any(|table| !matches!(table.extent, Extent::Excerpt | Extent::Lost)) {
        return Ok(Saved::Dump(dump));
    }
    let mut rules = Vec::new();
    dump.tables.iter().for_each(|table| table.each_rule(|_| true, |_, rule| rules.push(rule.summary())));
    fragment(&rules, "only some lines of a dump")
}
