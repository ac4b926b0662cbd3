//! Reads scenario files. One file gives a scenario for each of its modes.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use toml::{Table, Value};

use super::Scenario;
use crate::cluster::Mode;

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scenarios");

#[derive(Deserialize)]
struct File {
    #[serde(default = "every_mode")]
    modes: Vec<Mode>,
    /// What differs in one mode.
    #[serde(default, rename = "in")]
    differences: BTreeMap<Mode, Table>,
    #[serde(flatten)]
    common: Table,
}

fn every_mode() -> Vec<Mode> {
    Mode::ALL.into()
}

pub fn names() -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(DIRECTORY).with_context(|| format!("cannot list {DIRECTORY}"))? {
        let name = entry?.file_name();
        names.extend(name.to_string_lossy().strip_suffix(".toml").map(String::from));
    }
    names.sort();
    Ok(names)
}

pub fn load(name: &str) -> Result<Vec<Scenario>> {
    let path = Path::new(DIRECTORY).join(format!("{name}.toml"));
    let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(&text).with_context(|| format!("in {}", path.display()))
}

fn parse(text: &str) -> Result<Vec<Scenario>> {
    let File { modes, mut differences, common } = toml::from_str(text)?;
    ensure!(!modes.is_empty(), "`modes` is empty");
    let mut scenarios = Vec::new();
    for mode in modes {
        let mut table = common.clone();
        merge(&mut table, differences.remove(&mode).unwrap_or_default());
        scenarios.push(Scenario { mode, ..table.try_into()? });
    }
    ensure!(differences.is_empty(), "`in` names a mode that `modes` leaves out");
    Ok(scenarios)
}

/// Tables are merged key by key. Anything else is replaced.
fn merge(base: &mut Table, changes: Table) {
    for (key, change) in changes {
        match (base.get_mut(&key), change) {
            (Some(Value::Table(inner)), Value::Table(change)) => merge(inner, change),
            (_, change) => drop(base.insert(key, change)),
        }
    }
}
