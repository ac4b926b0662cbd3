//! Watched connections, as fast as one thread can open them, and the replay of such a stream.

use std::time::{Duration, Instant};

use anyhow::Result;
use kptrace_lab::{Lab, cluster::Mode, watch};

use super::tools::{Echo, Stream, cpu_time};

const CONNECTIONS: u32 = 60_000;
const RECORDED: u32 = 10_000;

pub fn run() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let echo = Echo::add(&mut lab)?;
    let connect = |count: u32| lab.client().in_network(|| (0..count).try_for_each(|_| echo.connect().map(drop)));
    println!(
        "| Connections | A second | Answered | Reported otherwise | Lost | kptrace's CPU for each | Peak memory |"
    );
    println!("|---|---|---|---|---|---|---|");
    for _ in 0..3 {
        let stream = Stream::start(lab.master1(), &format!("--port {}", Echo::NODE_PORT))?;
        let (started, idle) = (Instant::now(), cpu_time(&stream.process)?);
        connect(CONNECTIONS)?;
        let rate = f64::from(CONNECTIONS) / started.elapsed().as_secs_f64();
        std::thread::sleep(Duration::from_secs(1));
        let (peak, each) = (stream.process.memory("VmHWM")?, (cpu_time(&stream.process)? - idle) / CONNECTIONS);
        let tally = stream.stop()?;
        let answered = tally.outcomes.get("answered").copied().unwrap_or(0);
        let lost: u64 = ["syns", "events", "records"].map(|kind| tally.lost(kind)).iter().sum();
        println!(
            "| {CONNECTIONS} | {rate:.0} | {answered} | {} | {lost} | {each:.0?} | {peak:.0} MiB |",
            tally.reported() - answered
        );
    }

    let stream = Stream::start(lab.master1(), &format!("--port {} --write ~/recording", Echo::NODE_PORT))?;
    for _ in 0..RECORDED / 100 {
        connect(100)?;
        std::thread::sleep(Duration::from_millis(20));
    }
    let attempts = stream.stop()?.reported();
    let started = Instant::now();
    lab.master1()
        .sh(&format!("taskset -c 0 {} replay ~/recording --output json > /dev/null", watch::binary()?.display()))?;
    println!(
        "\nReplayed to JSON on one core: {:.0} attempts a second, of {attempts}.",
        attempts as f64 / started.elapsed().as_secs_f64()
    );
    Ok(())
}
