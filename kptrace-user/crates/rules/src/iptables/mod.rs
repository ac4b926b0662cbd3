//! Reads what `iptables-save`, `iptables -S`, `iptables -nvL` and `ebtables-save` print.

pub(crate) mod lines;
mod listing;
mod matches;
pub mod options;
mod reader;
mod section;
mod target;
#[cfg(test)]
mod tests;

use model::{facts::rules::TableFamily, net::Hook};

use self::options::{RuleOption, options, unquote};
pub(crate) use self::reader::read;
use crate::{
    BaseChain, Extent, Listed, Site, Table,
    rule::{Clause, Rule},
};

pub fn is_rule(text: &str) -> bool {
    text.starts_with("-A") || text.starts_with("--append")
}

/// `text` starts with `-A CHAIN`.
pub(crate) fn parse_rule(text: &str, is_ebtables: bool) -> Rule {
    let (mut matches, mut target, mut comment) = (Vec::new(), Vec::new(), None);
    // Each module with its options. `-p tcp` loads one without a name.
    let mut modules: Vec<(&str, Vec<RuleOption>)> = vec![("", Vec::new())];
    let mut is_in_target = false;
    for option in options(text) {
        match (option.name, if is_ebtables { matches::of_ebtables(&option) } else { matches::basic(&option) }) {
            (_, Some(basic)) => matches.push(basic),
            ("--comment", _) => comment = comment.or(Some(unquote(option.value).into())),
            ("-m" | "--match", _) => (is_in_target, _) = (false, modules.push((option.value, Vec::new()))),
            ("-j" | "--jump" | "-g" | "--goto", _) => (is_in_target, target) = (true, vec![option]),
            _ if is_in_target => target.push(option),
            _ => modules.last_mut().into_iter().for_each(|(_, gathered)| gathered.push(option)),
        }
    }
    matches.extend(modules.iter().filter_map(|(name, gathered)| matches::module(name, gathered)));
    Rule { handle: None, text: text.into(), comment, clauses: vec![Clause { matches, action: target::parse(&target) }] }
}

/// The built-in chains of a table of iptables or ebtables, at the kernel's priorities.
pub fn base_chains(table: &str, family: Option<TableFamily>, drops: impl Fn(Hook) -> bool) -> Vec<BaseChain> {
    use Hook::*;
    let is_bridge = family == Some(TableFamily::Bridge);
    let hooks: &[(Hook, i32)] = match (table, is_bridge) {
        ("filter", true) => &[(Input, -200), (Forward, -200), (Output, -200)],
        ("nat", true) => &[(Prerouting, -300), (Output, 100), (Postrouting, 300)],
        ("raw", _) => &[(Prerouting, -300), (Output, -300)],
        ("mangle", _) => &[(Prerouting, -150), (Input, -150), (Forward, -150), (Output, -150), (Postrouting, -150)],
        ("nat", _) => &[(Prerouting, -100), (Input, 100), (Output, -100), (Postrouting, 100)],
        ("filter", _) => &[(Input, 0), (Forward, 0), (Output, 0)],
        ("security", _) => &[(Input, 50), (Forward, 50), (Output, 50)],
        _ => &[],
    };
    let base_chain = |&(hook, priority): &(Hook, i32)| BaseChain {
        name: hook.name().into(),
        site: Site::Hook(hook),
        priority,
        is_nat: table == "nat" && !is_bridge,
        devices: Vec::new(),
        drops_by_policy: drops(hook),
    };
    hooks.iter().map(base_chain).collect()
}

/// A table that exists, or may, and of which nothing is shown.
fn unseen_table(name: &str, family: Option<TableFamily>, extent: Extent) -> Table {
    let mut table = Table::new(name, family, None, base_chains(name, family, |_| false), Listed::default());
    table.extent = extent;
    table
}
