//! Benchmarks of the real binary in the lab. Each is one file that prints one table.

mod block_list;
mod busy;
mod drop_report;
mod explain;
mod flood;
mod keys;
mod merge;
mod overhead;
mod ports;
mod recordings;
mod scale;
mod soak;
mod start;
mod throughput;
mod tools;
mod udp;

use std::{fs, thread};

use anyhow::{Result, ensure};

type Benchmark = (&'static str, fn() -> Result<()>);

const BENCHMARKS: [Benchmark; 16] = [
    ("start", start::run),
    ("drop-report", drop_report::run),
    ("overhead", overhead::run),
    ("throughput", throughput::run),
    ("busy", busy::run),
    ("block-list", block_list::run),
    ("flood", flood::run),
    ("udp", udp::run),
    ("established", overhead::established::run),
    ("recordings", recordings::run),
    ("keys", keys::run),
    ("explain", explain::run),
    ("ports", ports::run),
    ("scale", scale::run),
    ("merge", merge::run),
    ("soak", soak::run),
];

pub fn run(filter: Option<&str>) -> Result<()> {
    let is_chosen = |name: &str| filter.is_none_or(|filter| filter.split(',').any(|part| name.contains(part)));
    let chosen: Vec<_> = BENCHMARKS.iter().filter(|(name, _)| is_chosen(name)).collect();
    ensure!(!chosen.is_empty(), "the benchmarks are {}", BENCHMARKS.map(|(name, _)| name).join(", "));
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    println!("Linux {}, {} processors", kernel.trim(), thread::available_parallelism()?);
    for (name, run) in chosen {
        println!("\n## {name}\n");
        run()?;
    }
    Ok(())
}
