//! `watch --all-nodes` on a hundred simulated nodes, each attempt seen by two of them.

use std::{fs, time::Duration};

use anyhow::{Result, ensure};
use kptrace_lab::{
    cluster::simulation::{Conduct, Load, Simulation},
    host, wait, watch,
};
use rustix::process::Signal;
use serde_json::Value;

use super::tools::cpu_time;

const NODES: usize = 100;
const SECONDS: f64 = 15.0;
/// Attempts a second, and how they are shown.
const RUNS: [(f64, &str); 3] =
    [(10_000.0, "--output json --failures"), (20_000.0, "--output json --failures"), (5_000.0, "--output json")];

pub fn run() -> Result<()> {
    println!(
        "| Output | Offered a second | Sent | Merged | Merged a second | Not joined | Not shown | kptrace's CPU for each | Peak memory |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    RUNS.into_iter().try_for_each(measure)
}

fn measure((offered, flags): (f64, &str)) -> Result<()> {
    let a_second = offered / NODES as f64;
    let load = Load { attempts: (a_second * SECONDS) as u64, a_second };
    let simulation = Simulation::start(vec![Conduct::Works; NODES], load)?;
    // What is left is the statuses, and the attempts that were not joined.
    let script = format!(r#"exec "$0" watch --all-nodes {flags} > >(LC_ALL=C grep -vF '"hops":[' > ~/rest.json)"#);
    let mut process = simulation.host.spawn(host::command("bash")?.args(["-c", &script]).arg(watch::binary()?))?;
    process.wait_for_stderr(watch::READY)?;
    let (idle, started) = (cpu_time(&process)?, simulation.go());
    wait::within(Duration::from_secs_f64(SECONDS * 10.0), "the nodes to send", || {
        process.ensure_running()?;
        Ok(simulation.has_sent_all().then_some(()))
    })?;
    let (mut peak, busy) = (process.memory("VmHWM")?, cpu_time(&process)? - idle);
    process.signal(Signal::TERM)?;
    while let Ok(now) = process.memory("VmHWM") {
        peak = peak.max(now);
        std::thread::sleep(Duration::from_millis(10));
    }
    // The last failures are reported a second after their SYNs.
    let elapsed = started.elapsed().as_secs_f64() - 1.0;
    ensure!(process.wait()?.success(), "kptrace failed\n{}", process.log());

    let rest = fs::read_to_string(simulation.host.file("rest.json"))?;
    let rest: Vec<Value> = rest.lines().map(watch::parse).collect::<Result<_>>()?;
    let sum = |event: &str, pointer: &str| -> u64 {
        rest.iter().filter(|it| it["event"] == event).filter_map(|it| it.pointer(pointer)?.as_u64()).sum()
    };
    let (sent, merged) = (load.attempts * NODES as u64, sum("end", "/attempts"));
    let apart = rest.iter().filter(|record| record["type"] == "attempt").count();
    let (rate, unshown, each) = (merged as f64 / elapsed, sum("lost", "/lost/records"), busy / sent as u32);
    println!(
        "| `{flags}` | {offered} | {sent} | {merged} | {rate:.0} | {apart} | {unshown} | {each:.0?} | {peak:.0} MiB |"
    );
    Ok(())
}
