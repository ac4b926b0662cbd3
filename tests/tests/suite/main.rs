//! Every test that needs the lab. They are one program so that they share its control planes.

mod api_server;
mod cleanup;
mod errors;
mod guards;
mod interference;
mod selection;
mod silence;
mod stopping;
mod support;
mod text_output;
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
