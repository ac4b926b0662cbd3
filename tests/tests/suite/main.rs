//! Every test that needs the lab. They are one program so that they share its control planes.

mod afterwards;
mod api_server;
mod as_designed;
mod busy;
mod busy_rules;
mod check;
mod cleanup;
mod counters;
mod dns;
mod doctor;
mod endurance;
mod errors;
mod established;
mod explain;
mod guards;
mod interference;
mod ipvs;
mod kernels;
mod kubeconfig;
mod monitoring;
mod nfqueue;
mod ports;
mod recording;
mod selection;
mod selection_by_name;
mod silence;
mod stopping;
mod stream;
mod support;
mod symptoms;
mod systemd;
mod text_output;
mod trace_table;
mod tui;
mod udp;
mod untrusted_text;
mod why;

use std::process::ExitCode;

use anyhow::Result;
use kptrace_lab::{
    host::vm::{self, Kernel},
    runner,
    scenario::{self, Scenario},
};
use libtest_mimic::Arguments;

fn main() -> Result<ExitCode> {
    if vm::is_wanted() {
        return vm::boot();
    }
    if Kernel::running()?.is_some() {
        return run_in_vm();
    }
    let modules = [
        afterwards::tests(),
        monitoring::tests(),
        api_server::tests(),
        as_designed::tests(),
        busy::tests(),
        busy_rules::tests(),
        cleanup::tests(),
        check::tests(),
        counters::tests(),
        dns::tests(),
        udp::tests(),
        established::tests(),
        doctor::tests(),
        nfqueue::tests(),
        trace_table::tests(),
        endurance::tests(),
        explain::tests(),
        ports::tests(),
        recording::tests(),
        stream::tests(),
        tui::tests(),
        errors::tests(),
        guards::tests(),
        interference::tests(),
        kernels::tests(),
        kubeconfig::tests(),
        selection::tests(),
        selection_by_name::tests(),
        why::tests(),
        silence::tests(),
        stopping::tests(),
        symptoms::tests()?,
        text_output::tests(),
        untrusted_text::tests(),
    ];
    let trials = modules.into_iter().flatten().chain(scenario::trials(Scenario::check_diagnosis)?).collect();
    Ok(runner::run(Arguments::from_args(), trials))
}

/// Since a boot takes long, the filter may list several words, separated by commas.
fn run_in_vm() -> Result<ExitCode> {
    vm::borrow_control_plane()?;
    let mut arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let filter = arguments.filter.take().unwrap_or_default();
    let mut trials = kernels::vm_tests();
    trials.extend(ipvs::tests());
    trials.extend(established::tests());
    trials.extend(systemd::tests());
    // A whole run takes long, so a failure is told at once.
    trials.extend(scenario::trials(|it| it.check_diagnosis().inspect_err(|error| println!("\n{error:#}")))?);
    trials.extend(kernels::last_vm_test());
    trials.retain(|trial| filter.split(',').any(|word| trial.name().contains(word)));
    anyhow::ensure!(!trials.is_empty(), "no test's name contains `{filter}`");
    Ok(runner::run(arguments, trials))
}
