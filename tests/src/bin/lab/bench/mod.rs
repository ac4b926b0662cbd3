//! Benchmarks of the real binary in the lab. Each is one file, and one row of [`BENCHMARKS`].

mod drop_report;
mod explain;
mod ports;
mod start;

use std::{fs, thread, time::Duration};

use anyhow::{Result, ensure};
use kptrace_lab::{Lab, cluster::Mode};

const BENCHMARKS: &[Benchmark] = &[start::BENCHMARK, drop_report::BENCHMARK];
const RUNS: usize = 21;

struct Benchmark {
    name: &'static str,
    unit: &'static str,
    /// Takes so many samples in a working lab, which it may break.
    measure: fn(&mut Lab, usize) -> Result<Vec<f64>>,
}

pub fn run(filter: Option<&str>) -> Result<()> {
    match filter {
        Some("explain") => return explain::run(),
        Some("ports") => return ports::run(),
        _ => {}
    }
    let chosen: Vec<_> = BENCHMARKS.iter().filter(|it| filter.is_none_or(|filter| it.name.contains(filter))).collect();
    ensure!(!chosen.is_empty(), "no benchmark has that in its name");
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let processors = thread::available_parallelism()?;
    println!("Linux {}, {processors} processors, {RUNS} runs each\n", kernel.trim());
    println!("| Benchmark | Mode | Median | Quartiles | Range |\n|---|---|---|---|---|");
    for Benchmark { name, unit, measure } in chosen {
        for mode in Mode::ALL {
            let mut samples = measure(&mut Lab::start(mode)?, RUNS)?;
            samples.sort_by(f64::total_cmp);
            let [least, lower, median, upper, most] =
                [0, 1, 2, 3, 4].map(|part| samples[(samples.len() - 1) * part / 4]);
            println!("| {name} | {mode} | {median:.1} {unit} | {lower:.1} to {upper:.1} | {least:.1} to {most:.1} |");
        }
    }
    Ok(())
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}
