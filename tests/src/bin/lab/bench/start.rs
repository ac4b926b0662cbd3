//! From starting the process until it says that it is watching.

use std::time::Instant;

use anyhow::Result;
use kptrace_lab::{
    Lab,
    network::plan::NODE_PORT,
    watch::{READY, Watch},
};
use rustix::process::Signal;

use super::{Benchmark, milliseconds};

pub const BENCHMARK: Benchmark = Benchmark { name: "start to watching", unit: "ms", measure };

fn measure(lab: &mut Lab, runs: usize) -> Result<Vec<f64>> {
    let sample = |_| {
        let started = Instant::now();
        let mut watch = Watch::start(lab.master1(), &["--port", &NODE_PORT.to_string()])?;
        let ready = watch.process.wait_for_stderr(READY)?.read_at;
        watch.stop(Signal::TERM, |_| Ok(()))?;
        Ok(milliseconds(ready - started))
    };
    (0..runs).map(sample).collect()
}
