//! Reads scenario files. One file gives a scenario for each of its modes, on each kernel.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use toml::{Table, Value};

use super::Scenario;
use crate::{cluster::Mode, host::vm::Kernel};

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scenarios");

#[derive(Deserialize)]
struct File {
    #[serde(default = "every_mode")]
    modes: Vec<Mode>,
    /// In a virtual machine, where each takes long. By default the first of `modes`.
    vm_modes: Option<Vec<Mode>>,
    #[serde(default = "every_kernel")]
    kernels: Vec<Kernel>,
    /// What differs in one mode.
    #[serde(default, rename = "in")]
    differences: BTreeMap<Mode, Table>,
    #[serde(flatten)]
    common: Table,
}

fn every_mode() -> Vec<Mode> {
    Mode::ALL.into()
}

fn every_kernel() -> Vec<Kernel> {
    Kernel::ALL.into()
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

/// Those for a virtual machine with `kernel`, or with `None` for this machine.
pub fn load(name: &str, kernel: Option<Kernel>) -> Result<Vec<Scenario>> {
    let path = Path::new(DIRECTORY).join(format!("{name}.toml"));
    let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(name, &text, kernel).with_context(|| format!("in {}", path.display()))
}

fn parse(name: &str, text: &str, kernel: Option<Kernel>) -> Result<Vec<Scenario>> {
    let File { modes, vm_modes, kernels, differences, mut common } = toml::from_str(text)?;
    let vm_modes = vm_modes.unwrap_or_else(|| modes.iter().copied().take(1).collect());
    ensure!(!modes.is_empty() || !vm_modes.is_empty(), "`modes` is empty");
    let is_listed = |mode| modes.contains(mode) || vm_modes.contains(mode);
    ensure!(differences.keys().all(is_listed), "`in` names a mode that `modes` and `vm_modes` leave out");
    let modes = match kernel {
        Some(kernel) => vm_modes.into_iter().filter(|mode| kernels.contains(&kernel) && mode.runs_on(kernel)).collect(),
        None => modes,
    };
    let on_kernel = take_changes(&mut common, kernel)?;
    let mut scenarios = Vec::new();
    for mode in modes {
        let (mut table, mut in_mode) = (common.clone(), differences.get(&mode).cloned().unwrap_or_default());
        let on_both = take_changes(&mut in_mode, kernel)?;
        for changes in [in_mode, on_kernel.clone(), on_both] {
            merge(&mut table, changes);
        }
        scenarios.push(Scenario { name: name.into(), mode, kernel, ..table.try_into()? });
    }
    Ok(scenarios)
}

/// Removes `on`, whose keys are lists of kernels, and returns what it says of `kernel`.
fn take_changes(table: &mut Table, kernel: Option<Kernel>) -> Result<Table> {
    let on: Option<BTreeMap<String, Table>> = table.remove("on").map(Value::try_into).transpose()?;
    let mut all = Table::new();
    for (names, changes) in on.unwrap_or_default() {
        let kernels: Vec<Kernel> = names.split(' ').map(str::parse).collect::<Result<_>>()?;
        if kernel.is_some_and(|kernel| kernels.contains(&kernel)) {
            merge(&mut all, changes);
        }
    }
    Ok(all)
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
