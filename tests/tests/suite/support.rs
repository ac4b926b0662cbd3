//! What the tests of this suite share.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab,
    client::Connection,
    host::Host,
    network::plan::Node,
    scenario::pattern,
    wait,
    watch::{Output, Watch},
};
use serde_json::{Value, json};

/// Selects the dashboard's NodePort.
pub const PORT: [&str; 2] = ["--port", "30465"];

/// The same, with the trace table.
pub const TRACED_PORT: [&str; 3] = ["--port", "30465", "--trace-rules"];

/// Defines a module's `tests()`. Only a function that is listed runs, and any other is dead code.
macro_rules! tests {
    ($($test:ident),+ $(,)?) => {
        pub fn tests() -> Vec<libtest_mimic::Trial> {
            let module = module_path!().trim_start_matches("suite::");
            vec![$(kptrace_lab::runner::trial(format!("{module}::{}", stringify!($test)), $test)),+]
        }
    };
}
pub(crate) use tests;

pub fn with_port(more: &[&'static str]) -> Vec<&'static str> {
    [&PORT, more].concat()
}

pub fn silence_master1(lab: &mut Lab) -> Result<()> {
    lab.freeze(Node::Master1)?;
    lab.master1().sh("iptables -P FORWARD DROP; iptables -F FORWARD").map(drop)
}

pub fn answered() -> Value {
    json!({"outcome": "answered", "cause": null})
}

pub fn dropped_by_policy() -> Value {
    json!({"cause": {"code": "firewall-drop"}, "rule": {"table": "filter", "chain": "FORWARD", "policy": true}})
}

/// Requires one attempt for each of the clients' `ports`, each matching `expected`, and no other.
pub fn require_attempts(output: &Output, ports: &[u16], expected: &Value) -> Result<()> {
    let attempts = output.attempts();
    let mut reported: Vec<_> = attempts.iter().filter_map(|attempt| attempt["client"]["port"].as_u64()).collect();
    let mut wanted: Vec<_> = ports.iter().copied().map(u64::from).collect();
    reported.sort_unstable();
    wanted.sort_unstable();
    ensure!(reported == wanted, "expected attempts from ports {wanted:?}, found {reported:?}");
    attempts.into_iter().try_for_each(|attempt| pattern::require(expected, attempt))
}

pub fn ports(connections: &[Connection]) -> Vec<u16> {
    connections.iter().map(|connection| connection.source_port).collect()
}

/// Requires the `start` record to match `expected`.
pub fn require_setup(output: &Output, expected: &Value) -> Result<()> {
    pattern::require(expected, output.status("start").context("there is no `start` record")?)
}

/// Requires exactly one warning, which has `word` in it.
pub fn require_one_warning(output: &Output, word: &str) -> Result<()> {
    let warnings = output.warnings();
    ensure!(matches!(warnings[..], [only] if only.contains(word)), "expected one warning about {word}: {warnings:?}");
    Ok(())
}

/// The IDs of the BPF objects that a process holds. Other tests' kptraces share the kernel.
pub fn held_ids(pid: u32, field: &str) -> Result<BTreeSet<u64>> {
    let mut ids = BTreeSet::new();
    for descriptor in fs::read_dir(format!("/proc/{pid}/fdinfo"))? {
        // A descriptor may close between the listing and the reading.
        let info = fs::read_to_string(descriptor?.path()).unwrap_or_default();
        ids.extend(info.lines().filter_map(|line| line.strip_prefix(field)?.trim().parse::<u64>().ok()));
    }
    Ok(ids)
}

pub fn loaded(host: &Host, kind: &str, ids: &BTreeSet<u64>) -> Result<Vec<Value>> {
    let mut found = Vec::new();
    for id in ids {
        // bpftool reports a missing object as JSON too, and fails.
        let object: Value = serde_json::from_str(&host.sh(&format!("bpftool --json {kind} show id {id} || true"))?)?;
        match object["error"].as_str() {
            Some(error) => ensure!(error.contains("No such file"), "bpftool: {error}"),
            None => found.push(object),
        }
    }
    Ok(found)
}

/// The kernel frees them after a grace period.
pub fn wait_until_unloaded(host: &Host, kind: &str, ids: &BTreeSet<u64>) -> Result<()> {
    wait::until(&format!("every {kind} of {ids:?} to go"), || Ok(loaded(host, kind, ids)?.is_empty().then_some(())))
}

/// A host with no Kubernetes. A closed port on its loopback gives attempts enough for many tests.
pub fn lone_host() -> Result<Host> {
    let host = Host::new("alone")?;
    host.ip("link set lo up").map(|()| host)
}

pub fn trace_tables(host: &Host) -> Result<Vec<String>> {
    let tables = host.sh("nft list tables")?;
    Ok(tables.lines().filter(|line| line.starts_with("table inet kptrace-")).map(String::from).collect())
}

pub fn await_status(watch: &mut Watch, event: &str) -> Result<()> {
    wait::until(event, || Ok(watch.output()?.status(event).map(drop))).with_context(|| watch.process.log())
}
