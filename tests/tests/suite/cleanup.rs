//! kptrace changes nobody's rules, and leaves nothing behind.

use anyhow::{Result, ensure};
use kptrace_lab::{Lab, client::Sees, cluster::Mode, network::plan::Node, watch::Watch};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

tests![
    kill_leaves_no_program_link_or_table,
    iptables_save_does_not_list_the_trace_table,
    no_legacy_table_is_created,
    no_further_legacy_table_is_created,
];

fn kill_leaves_no_program_link_or_table() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let node = lab.master1();
    let mut watch = Watch::start(node, &TRACED_PORT)?;
    let visit = lab.visit_dashboard()?;
    watch.wait_until(|output| require_attempts(output, &[visit.source_port], &answered()))?;

    let held = |field| held_ids(watch.process.pid(), field);
    let (programs, links, maps) = (held("prog_id:")?, held("link_id:")?, held("map_id:")?);
    ensure!(!links.is_empty() && !maps.is_empty(), "kptrace holds links {links:?} and maps {maps:?}");
    let ours = loaded(node, "prog", &programs)?;
    let is_named = |program: &Value| program["name"].as_str().is_some_and(|name| name.starts_with("kpt_"));
    ensure!(!ours.is_empty() && ours.iter().all(is_named), "programs must be named kpt_*: {ours:?}");
    ensure!(trace_tables(node)?.len() == 1, "there is no trace table to leave behind");

    watch.process.signal(Signal::KILL)?;
    watch.process.wait()?;
    ensure!(trace_tables(node)?.is_empty(), "the trace table outlived kptrace");
    for (kind, ids) in [("link", links), ("prog", programs), ("map", maps)] {
        wait_until_unloaded(node, kind, &ids)?;
    }
    lab.visit_dashboard().map(drop)
}

fn iptables_save_does_not_list_the_trace_table() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    lab.freeze(Node::Master1)?;
    let save = || lab.master1().sh(r"{ iptables-save; ip6tables-save; } 2>&1 | sed '/^# .* on /d; s/\[[0-9:]*\]$//'");
    let before = save()?;
    ensure!(before.contains("KUBE-SERVICES"), "iptables-save printed no rules: {before}");
    let watch = Watch::start(lab.master1(), &TRACED_PORT)?;
    ensure!(trace_tables(lab.master1())?.len() == 1, "there is no trace table");
    let during = save()?;
    ensure!(during == before, "iptables-save changed from\n{before}to\n{during}");
    watch.stop(Signal::TERM, |_| Ok(()))?;
    ensure!(trace_tables(lab.master1())?.is_empty(), "the trace table outlived kptrace");
    Ok(())
}

fn no_legacy_table_is_created() -> Result<()> {
    diagnose_and_compare_legacy_tables(Mode::IptablesNft)
}

fn no_further_legacy_table_is_created() -> Result<()> {
    diagnose_and_compare_legacy_tables(Mode::IptablesLegacy)
}

/// Naming a legacy table to `iptables-legacy-save` creates it, and a diagnosis reads the rules.
fn diagnose_and_compare_legacy_tables(mode: Mode) -> Result<()> {
    let mut lab = Lab::start(mode)?;
    silence_master1(&mut lab)?;
    let tables = || lab.master1().sh("cat /proc/net/ip_tables_names /proc/net/ip6_tables_names");
    let before = tables()?;
    ensure!(before.is_empty() != (mode == Mode::IptablesLegacy), "legacy tables in {mode} mode: {before}");
    let watch = Watch::start(lab.master1(), &PORT)?;
    let port = lab.connect(Node::Master1.node_port(), &Sees::Timeout)?.source_port;
    watch.conclude(|output| require_attempts(output, &[port], &json!({"cause": {"code": "firewall-drop"}})))?;
    let after = tables()?;
    ensure!(after == before, "legacy tables changed from {before:?} to {after:?}");
    Ok(())
}
