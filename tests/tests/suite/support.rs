//! What the tests of this suite share.

use anyhow::{Context, Result, ensure};
use kptrace_lab::{Lab, client::Connection, host::Host, network::plan::Node, scenario::pattern, watch::Output};
use serde_json::{Value, json};

/// Selects the dashboard's NodePort.
pub const PORT: [&str; 2] = ["--port", "30465"];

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

pub fn trace_tables(host: &Host) -> Result<Vec<String>> {
    let tables = host.sh("nft list tables")?;
    Ok(tables.lines().filter(|line| line.starts_with("table inet kptrace-")).map(String::from).collect())
}
