//! The nftables table that `--trace-rules` adds, and that nothing else does.

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab,
    client::{Dial, Sees},
    cluster::{
        Mode,
        objects::{Pod, Service},
    },
    host::{self, Host, Process},
    network::plan::Node,
    wait,
    watch::{self, Watch},
};
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

tests![
    by_default_no_command_changes_the_ruleset,
    a_ruleset_saved_during_a_watch_loads,
    the_flag_says_what_it_means,
    a_table_that_came_back_is_pointed_out,
    only_a_change_of_ports_is_a_transaction,
];

/// `nft monitor`, once it listens.
struct Monitor<'a>(Process, &'a Host);

impl<'a> Monitor<'a> {
    fn start(host: &'a Host) -> Result<Self> {
        let monitor = Self(host.spawn(host::command("stdbuf")?.args(["-oL", "nft", "monitor"]))?, host);
        monitor.changes("first").map(|_| monitor)
    }

    /// All that has changed so far, apart from the tables with which this finds out.
    fn changes(&self, marker: &str) -> Result<Vec<String>> {
        let table = format!("table inet monitor-{marker}");
        wait::until("nft monitor", || {
            self.1.sh(&format!("nft add {table}; nft delete {table}"))?;
            Ok(self.0.stdout_text().contains(&table).then_some(()))
        })?;
        let lines = self.0.stdout().into_iter().map(|line| line.text);
        Ok(lines
            .filter(|line| !line.contains("inet monitor-") && !line.starts_with('#') && !line.starts_with("trace "))
            .collect())
    }
}

fn by_default_no_command_changes_the_ruleset() -> Result<()> {
    let mut lab = Lab::start(Mode::Nftables)?;
    lab.freeze(Node::Master1)?;
    let (node, kptrace) = (lab.master1(), watch::binary()?.display().to_string());
    let (monitor, watch) = (Monitor::start(node)?, Watch::start(node, &PORT)?);
    let visit = lab.visit_dashboard()?;
    let output = watch.conclude(|output| require_attempts(output, &[visit.source_port], &answered()))?;
    require_setup(&output, &json!({"hooks": true, "rule_trace": false}))?;
    ensure!(output.warnings().is_empty(), "{}", output.stderr);
    node.sh(&format!("{kptrace} check; {kptrace} doctor"))?;
    let changes = monitor.changes("last")?;
    ensure!(changes.is_empty(), "the ruleset changed: {changes:#?}");
    Ok(())
}

fn a_ruleset_saved_during_a_watch_loads() -> Result<()> {
    let lab = Lab::start(Mode::Nftables)?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    lab.master1().sh("nft list ruleset > ~/saved; nft flush ruleset; nft -f ~/saved")?;
    let visit = lab.visit_dashboard()?;
    watch.conclude(|output| require_attempts(output, &[visit.source_port], &answered())).map(drop)
}

fn the_flag_says_what_it_means() -> Result<()> {
    let host = lone_host()?;
    for flag in ["--trace-rules", "--force-rule-trace"] {
        let watch = Watch::start(&host, &with_port(&["--no-api", flag]))?;
        ensure!(trace_tables(&host)?.len() == 1, "{flag} adds no table");
        watch.stop(Signal::TERM, |output| require_one_warning(output, "would not load"))?;
        let said = host.sh(&format!("! {} watch {flag} --read-only 2>&1", watch::binary()?.display()))?;
        ensure!(said.contains("cannot be used with"), "--read-only does not refuse {flag}: {said}");
    }
    Ok(())
}

fn a_table_that_came_back_is_pointed_out() -> Result<()> {
    let (host, kptrace) = (lone_host()?, watch::binary()?.display().to_string());
    let doctor = || host.sh(&format!("{kptrace} doctor --no-api --output json | grep leftover-table"));
    let traced = Watch::start(&host, &with_port(&["--no-api", "--trace-rules"]))?;
    ensure!(doctor()?.contains(r#""state":"ok""#), "a running kptrace's table is called a leftover");
    host.sh("nft -j list ruleset > ~/saved")?;
    traced.stop(Signal::TERM, |_| Ok(()))?;
    host.sh(r#"nft -j -f ~/saved; nft -j '{"nftables": [{"table": {"family": "inet", "name": "kptrace-x; flush ruleset"}}]}'"#)?;
    host.sh("nft add table inet site")?;

    let output = Watch::start(&host, &with_port(&["--no-api"]))?.stop(Signal::TERM, |_| Ok(()))?;
    let (warnings, findings) = (output.warnings(), doctor()?);
    ensure!(warnings.len() == 2, "expected a warning for each table: {warnings:?}");
    for warning in warnings {
        let command = warning.split('`').nth(1).context("there is no command")?;
        ensure!(findings.contains(command) && findings.contains("limited"), "doctor lacks `{command}`: {findings}");
        host.sh(command)?;
    }
    ensure!(host.sh("nft list tables")? == "table inet site\n", "the commands did not delete just those tables");
    Ok(())
}

fn only_a_change_of_ports_is_a_transaction() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    lab.freeze(Node::Master1)?;
    let node = lab.master1().clone();
    let mut watch = Watch::start(&node, &["--service", "kube-system/kubernetes-dashboard", "--trace-rules"])?;
    let monitor = Monitor::start(&node)?;
    lab.apply_pod(Pod { name: "second".into(), node: Node::Master1, ..Pod::default() })?;
    // A SYN to the new endpoint is followed only once the selection has changed.
    wait::until("the new endpoint to be selected", || {
        Dial::to("10.32.1.2:8443".parse()?).expect(&node, &Sees::greeting("second"))?;
        Ok(watch.output()?.attempts().first().map(drop))
    })?;
    let changes = monitor.changes("endpoint")?;
    ensure!(changes.is_empty(), "a new endpoint changed the ruleset: {changes:#?}");

    lab.apply_service(Service { target_port: 9090, ..Service::default() })?;
    wait::until("the new port to be traced", || Ok(node.sh("nft list ruleset")?.contains("dport 9090").then_some(())))?;
    watch.process.ensure_running()
}
