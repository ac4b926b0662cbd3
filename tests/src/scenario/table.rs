//! What each scenario expects on each kernel, as a Markdown table.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{expectation::Evidence, file};
use crate::{cluster::Mode, host::vm::Kernel};

pub fn table() -> Result<String> {
    let mut table = format!("| Scenario | Cause | {} |\n", Kernel::ALL.map(|kernel| kernel.to_string()).join(" | "));
    table += &format!("|---|---|{}\n", "---|".repeat(Kernel::ALL.len()));
    for name in file::names()? {
        let mut rows = BTreeMap::<Mode, [Option<(String, String)>; 3]>::new();
        for (column, kernel) in Kernel::ALL.into_iter().enumerate() {
            for scenario in file::load(&name, Some(kernel))? {
                let expectation = scenario.expect.resolve(scenario.mode, Some(kernel), Evidence::Default);
                rows.entry(scenario.mode).or_default()[column] = Some(expectation.verdict());
            }
        }
        for (mode, cells) in rows {
            // The newest kernel has the most evidence, and so the most specific cause.
            let Some((best, _)) = cells.iter().flatten().next_back() else { continue };
            let cell = |cell: &Option<(String, String)>| match cell {
                Some((code, certainty)) if code == best => certainty.clone(),
                Some((code, certainty)) => format!("**{code}**, {certainty}"),
                None => "-".into(),
            };
            let mode = if mode == Mode::default() { String::new() } else { format!(" ({mode})") };
            table += &format!("| {name}{mode} | {best} | {} |\n", cells.each_ref().map(cell).join(" | "));
        }
    }
    Ok(table)
}
