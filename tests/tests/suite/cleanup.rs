//! kptrace changes nobody's rules, and leaves nothing behind.

use std::{collections::BTreeSet, fs};

use anyhow::{Result, ensure};
use kptrace_lab::{Lab, client::Sees, cluster::Mode, host::Host, network::plan::Node, wait, watch::Watch};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

tests![
    kill_leaves_no_program_link_or_table,
    iptables_save_does_not_list_the_trace_table,
    no_legacy_table_is_created,
    no_further_legacy_table_is_created,
    read_only_makes_no_table,
];

fn kill_leaves_no_program_link_or_table() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let node = lab.master1();
    let mut watch = Watch::start(node, &PORT)?;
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
        // The kernel frees them after a grace period.
        wait::until(&format!("every {kind} of {ids:?} to go"), || {
            Ok(loaded(node, kind, &ids)?.is_empty().then_some(()))
        })?;
    }
    lab.visit_dashboard().map(drop)
}

/// The IDs of the BPF objects that a process holds. Other tests' kptraces share the kernel.
fn held_ids(pid: u32, field: &str) -> Result<BTreeSet<u64>> {
    let mut ids = BTreeSet::new();
    for descriptor in fs::read_dir(format!("/proc/{pid}/fdinfo"))? {
        // A descriptor may close between the listing and the reading.
        let info = fs::read_to_string(descriptor?.path()).unwrap_or_default();
        ids.extend(info.lines().filter_map(|line| line.strip_prefix(field)?.trim().parse::<u64>().ok()));
    }
    Ok(ids)
}

fn loaded(host: &Host, kind: &str, ids: &BTreeSet<u64>) -> Result<Vec<Value>> {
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

fn iptables_save_does_not_list_the_trace_table() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    lab.freeze(Node::Master1)?;
    let save = || lab.master1().sh(r"{ iptables-save; ip6tables-save; } 2>&1 | sed '/^# .* on /d; s/\[[0-9:]*\]$//'");
    let before = save()?;
    ensure!(before.contains("KUBE-SERVICES"), "iptables-save printed no rules: {before}");
    let watch = Watch::start(lab.master1(), &PORT)?;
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

fn read_only_makes_no_table() -> Result<()> {
    let lab = Lab::start(Mode::Nftables)?;
    let before = lab.master1().sh("nft list tables")?;
    let mut watch = Watch::start(lab.master1(), &with_port(&["--read-only"]))?;
    let visit = lab.visit_dashboard()?;
    watch.wait_until(|output| require_attempts(output, &[visit.source_port], &answered()))?;
    let during = lab.master1().sh("nft list tables")?;
    ensure!(during == before, "the tables changed from\n{before}to\n{during}");
    watch.conclude(|output| require_setup(output, &json!({"rule_trace": false}))).map(drop)
}
