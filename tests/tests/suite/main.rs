//! Every test that needs the lab. They are one program so that they share its control planes.

mod api_server;
mod check;
mod cleanup;
mod doctor;
mod endurance;
mod errors;
mod explain;
mod guards;
mod interference;
mod ports;
mod recording;
mod selection;
mod silence;
mod stopping;
mod stream;
mod support;
mod text_output;
mod tui;
mod untrusted_text;

use std::process::ExitCode;

use anyhow::Result;
use kptrace_lab::{
    runner,
    scenario::{self, Scenario},
};
use libtest_mimic::Arguments;

fn main() -> Result<ExitCode> {
    let modules = [
        api_server::tests(),
        cleanup::tests(),
        check::tests(),
        doctor::tests(),
        endurance::tests(),
        explain::tests(),
        ports::tests(),
        recording::tests(),
        stream::tests(),
        tui::tests(),
        errors::tests(),
        guards::tests(),
        interference::tests(),
        selection::tests(),
        silence::tests(),
        stopping::tests(),
        text_output::tests(),
        untrusted_text::tests(),
    ];
    let trials = modules.into_iter().flatten().chain(scenario::trials(Scenario::check_diagnosis)?).collect();
    Ok(runner::run(Arguments::from_args(), trials))
}
