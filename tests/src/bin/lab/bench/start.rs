//! From starting the process until it says that it is watching.

use std::time::Instant;

use anyhow::Result;
use kptrace_lab::{network::plan::NODE_PORT, watch};

use super::tools::time_in_each_mode;

pub fn run() -> Result<()> {
    time_in_each_mode(
        |_| Ok(()),
        |lab| {
            let started = Instant::now();
            let mut process = watch::spawn(lab.master1(), "json", &["--port", &NODE_PORT.to_string()])?;
            Ok(process.wait_for_stderr(watch::READY)?.read_at - started)
        },
    )
}
