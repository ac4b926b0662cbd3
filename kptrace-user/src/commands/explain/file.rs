//! Reads the file of `--rules`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use model::facts::rules::Rule;
use rules::save::{self, Dump, Expected, Extent, ParseError, summarize};

use super::Fragment;

/// Several times the dump of a node with 200,000 rules.
const MAX_MEBIBYTES: u64 = 256;
pub const HOW_TO_SAVE: &str = "sudo iptables-save > rules.txt";

pub enum Saved {
    Dump(Dump),
    Fragment(Fragment),
}

pub fn read(path: &Path, port: u16) -> Result<Saved> {
    let name = if path == Path::new("-") { "standard input".into() } else { path.display().to_string() };
    let fragment = |rules: &[Rule], what: &str| {
        Fragment::find(rules, port).map(Saved::Fragment).with_context(|| {
            format!(
                "{name} holds {what}, in which no Service has port {port}; \
                 save all of the rules on the node with `{HOW_TO_SAVE}`"
            )
        })
    };
    let dump = match save::parse(&host::read_file(path, MAX_MEBIBYTES)?) {
        Ok(dump) => dump,
        Err(ParseError::Listing { rules, .. }) => return fragment(&rules, "the output of `iptables -L`"),
        Err(error @ ParseError::Nftables { .. }) => bail!(
            "{name}, {error}. Native rules are not evaluated: `kptrace watch --port {port} --trace-rules` is needed, on the node"
        ),
        Err(error) => bail!("{name}, {error}"),
    };
    let legacy = if dump.omits_legacy_tables { "; its warning says to use `iptables-legacy-save`" } else { "" };
    ensure!(!dump.tables.is_empty(), "{name} has no rules, but expected {}{legacy}", Expected::Dump);
    if dump.tables.iter().any(|table| table.extent != Extent::Excerpt) {
        return Ok(Saved::Dump(dump));
    }
    let rules = dump
        .tables
        .iter()
        .flat_map(|table| table.chains.iter().flat_map(|chain| &chain.rules).map(move |text| summarize(text, table)));
    fragment(&rules.collect::<Vec<_>>(), "only some lines of a dump")
}
