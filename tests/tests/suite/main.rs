//! Every test that needs the lab. They are one program so that they share its control planes.

use std::process::ExitCode;

use anyhow::Result;
use kptrace_lab::{
    runner,
    scenario::{self, Scenario},
};
use libtest_mimic::Arguments;

fn main() -> Result<ExitCode> {
    let trials = scenario::trials(Scenario::check_diagnosis)?;
    Ok(runner::run(Arguments::from_args(), trials))
}
