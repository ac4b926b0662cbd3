//! A million SYNs with tuples of their own, at the silent master, faster than they can be read.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use anyhow::Result;
use kptrace_lab::{
    Lab,
    cluster::Mode,
    load::RawSyns,
    network::plan::{NODE_PORT, Node},
};

use super::{drop_report::silence_master1, tools::Stream};

const SYNS: u32 = 1_000_000;

pub fn run() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    // A SYN that FORWARD drops leaves no conntrack entry, whose limit is machine-wide.
    silence_master1(&mut lab)?;
    let log = kernel_log()?;
    let stream = Stream::start(lab.master1(), &format!("--port {NODE_PORT}"))?;
    let mut syns = RawSyns::new(lab.client(), (Node::Master1.addresses().v4, NODE_PORT))?;
    let started = Instant::now();
    (0..SYNS).try_for_each(|number| syns.send(number, RawSyns::sequence(number)))?;
    let rate = f64::from(SYNS) / started.elapsed().as_secs_f64();
    std::thread::sleep(Duration::from_secs(2));
    let peak = stream.process.memory("VmHWM")?;
    let tally = stream.stop()?;
    let (reported, syns, records) = (tally.reported(), tally.lost("syns"), tally.lost("records"));
    println!(
        "| Sent | A second | Reported | Lost SYNs | Lost records | Unaccounted | Peak memory | Kernel log lines |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let (unaccounted, lines) = (
        i64::from(SYNS) - (reported + syns + records) as i64,
        kernel_log()?.lines().filter(|line| !log.contains(line)).count(),
    );
    println!("| {SYNS} | {rate:.0} | {reported} | {syns} | {records} | {unaccounted} | {peak:.0} MiB | {lines} |");
    println!("\nOutcomes: {:?}. Lost events: {}.", tally.outcomes, tally.lost("events"));
    Ok(())
}

fn kernel_log() -> Result<String> {
    Ok(String::from_utf8_lossy(&Command::new("dmesg").output()?.stdout).into())
}
