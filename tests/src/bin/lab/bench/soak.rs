//! Memory over twenty minutes of traffic, while Services come and go.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use kptrace_lab::{
    Lab,
    client::Sees,
    cluster::{Mode, objects::Service},
    network::plan::Node,
};

use super::tools::{Echo, Stream};

const MINUTES: u64 = 20;
/// Each round makes one Service, deletes another, and opens this many connections.
const ROUND: Duration = Duration::from_secs(2);
const CONNECTIONS: u64 = 100;

pub fn run() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let echo = Echo::add(&mut lab)?;
    let stream =
        Stream::start(lab.master1(), &format!("--port 30000-32767 --service kube-system/{}", Service::default().name))?;
    let (started, mut round, mut readings) = (Instant::now(), 0u32, Vec::new());
    while started.elapsed().as_secs() < MINUTES * 60 {
        round += 1;
        let port = 31_000 + round % 1000;
        lab.master1().sh(&format!(
            "kubectl create service nodeport churn-{round} --tcp 80 --node-port {port}
             kubectl delete service churn-{} --ignore-not-found --wait=false",
            round - 1
        ))?;
        lab.client().in_network(|| (1..CONNECTIONS).try_for_each(|_| echo.connect().map(drop)))?;
        // A failure too, on a port of its own each time.
        lab.connect(Node::Master1.port(32_000 + (round % 700) as u16), &Sees::Refused)?;
        thread::sleep((ROUND * round).saturating_sub(started.elapsed()));
        if started.elapsed().as_secs() / 120 > readings.len() as u64 {
            readings.push(format!("{:.1}", stream.process.memory("VmRSS")?));
        }
    }
    let tally = stream.stop()?;
    println!("Resident MiB, every 2 minutes: {}", readings.join(", "));
    println!(
        "{round} Services made and deleted. {} of {} connections reported. Lost: {:?}",
        tally.reported(),
        u64::from(round) * CONNECTIONS,
        tally.lost
    );
    Ok(())
}
