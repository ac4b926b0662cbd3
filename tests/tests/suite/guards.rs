//! Where watching could hurt a node, kptrace uses less evidence and says so.

use anyhow::{Context, Result, ensure};
use kptrace_lab::{Lab, cluster::Mode, scenario::pattern, watch::Watch};
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

tests![
    a_logger_that_comes_later_ends_the_trace,
    legacy_tables_with_a_logger_get_no_trace,
    legacy_tables_without_a_logger_are_traced,
    force_rule_trace_overrides_the_legacy_guard,
];

/// A lab in legacy mode, with this logger bound for both families in master1's namespace.
fn legacy_lab(logger: &str) -> Result<Lab> {
    let lab = Lab::start(Mode::IptablesLegacy)?;
    for (family, name) in [(2, "ipv4"), (10, "ipv6")] {
        lab.master1().set_net_sysctl(&format!("netfilter/nf_log/{family}"), &logger.replace("FAMILY", name))?;
    }
    Ok(lab)
}

fn legacy_tables_with_a_logger_get_no_trace() -> Result<()> {
    let lab = legacy_lab("nf_log_FAMILY")?;
    let watch = Watch::start(lab.master1(), &TRACED_PORT)?;
    ensure!(trace_tables(lab.master1())?.is_empty(), "there is a trace table");
    let visit = lab.visit_dashboard()?;
    let output = watch.conclude(|output| {
        require_setup(output, &json!({"hooks": true, "rule_trace": false}))?;
        require_one_warning(output, "--force-rule-trace")?;
        require_attempts(output, &[visit.source_port], &answered())
    });
    output.map(drop)
}

/// No SYN is sent, so nothing reaches the kernel's log.
fn a_logger_that_comes_later_ends_the_trace() -> Result<()> {
    let lab = legacy_lab("NONE")?;
    let mut watch = Watch::start(lab.master1(), &TRACED_PORT)?;
    lab.master1().set_net_sysctl("netfilter/nf_log/2", "nf_log_ipv4")?;
    watch.wait_until(|output| {
        let change = output.status("evidence").context("there is no `evidence` record")?;
        pattern::require(&json!({"hooks": true, "rule_trace": false}), change)
    })?;
    ensure!(trace_tables(lab.master1())?.is_empty(), "the table is still there");
    Ok(())
}

fn legacy_tables_without_a_logger_are_traced() -> Result<()> {
    require_rule_trace(&legacy_lab("NONE")?, &TRACED_PORT)
}

/// No SYN is sent, so nothing reaches the kernel's log.
fn force_rule_trace_overrides_the_legacy_guard() -> Result<()> {
    require_rule_trace(&legacy_lab("nf_log_FAMILY")?, &with_port(&["--force-rule-trace"]))
}

fn require_rule_trace(lab: &Lab, args: &[&str]) -> Result<()> {
    let watch = Watch::start(lab.master1(), args)?;
    ensure!(trace_tables(lab.master1())?.len() == 1, "there is no trace table");
    watch.stop(Signal::TERM, |output| require_setup(output, &json!({"rule_trace": true}))).map(drop)
}
