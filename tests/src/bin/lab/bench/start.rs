//! From starting the process until it says that it is watching.

use std::time::Instant;

use anyhow::Result;
use kptrace_lab::{Lab, cluster::Mode, host, network::plan::NODE_PORT, watch};

use super::tools::{RUNS, Spread, builds, milliseconds};

pub fn run() -> Result<()> {
    let (lab, builds) = (Lab::start(Mode::IptablesNft)?, builds()?);
    let mut samples = vec![Vec::new(); builds.len()];
    for _ in 0..RUNS {
        for ((_, binary), samples) in builds.iter().zip(&mut samples) {
            let (mut command, started) = (host::command(binary)?, Instant::now());
            command.args(["watch", "--output", "json", "--port", &NODE_PORT.to_string()]);
            let mut process = lab.master1().spawn(&mut command)?;
            samples.push(milliseconds(process.wait_for_stderr(watch::READY)?.read_at - started));
        }
    }
    println!("| Build | Milliseconds, median of {RUNS} (quartiles) |\n|---|---|");
    builds.iter().zip(samples).for_each(|((name, _), samples)| println!("| {name} | {} |", Spread::of(samples)));
    Ok(())
}
