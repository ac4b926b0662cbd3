//! The processor time that each tracer adds to traffic that it is not asked about.
//!
//! One thread is both client and server, so every packet's whole way runs on that thread and no
//! time goes to waking another. That is the worst case for a tracer's share.
//!
//! Tracepoints fire in every namespace, so with the outside client kptrace also pays for that client's
//! device and the switch's, which would be other machines'. With a pod as client, every device is the node's.

use std::{
    io::{Read, Write},
    time::Duration,
};

use anyhow::Result;
use kptrace_lab::{
    Lab,
    cluster::{Mode, objects::Pod},
    host::{self, Process},
    network::plan::Node,
    watch,
};
use rustix::time::{ClockId, clock_gettime};

use super::tools::{Echo, Spread, cpu_time};

const ROUNDS: usize = 21;
const CLIENTS: [&str; 2] = ["caller", "client"];
const TRACERS: [&str; 5] = ["kptrace", "kptrace --read-only", "kptrace, attempt open", "tcpdump", "nft monitor trace"];
type Work = fn(&Echo) -> Result<()>;
const WORK: [(&str, Work); 3] = [("1-byte ping-pong", ping_pong), ("Bulk TCP", bulk), ("New connections", connections)];

pub fn run() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let echo = Echo::add(&mut lab)?;
    let (name, app) = (CLIENTS[0].into(), CLIENTS[0].into());
    lab.apply_pod(Pod { name, app, node: Node::Master1, serves: false, ..Pod::default() })?;
    lab.network.host(CLIENTS[0])?.set_net_sysctl("netfilter/nf_conntrack_tcp_timeout_close", "1")?;
    let mut added = vec![vec![Vec::new(); CLIENTS.len() * WORK.len()]; TRACERS.len()];
    for _ in 0..ROUNDS {
        let mut before = measure(&lab, &echo, None)?;
        for (tracer, samples) in TRACERS.iter().zip(&mut added) {
            let process = start(&lab, tracer)?;
            let traced = measure(&lab, &echo, Some(&process))?;
            drop(process);
            lab.master1().sh("nft add table inet bench; nft delete table inet bench")?;
            // The machine's speed drifts, so each sample is set against the two around it.
            let after = measure(&lab, &echo, None)?;
            for (work, samples) in samples.iter_mut().enumerate() {
                samples.push((2.0 * traced[work] / (before[work] + after[work]) - 1.0) * 100.0);
            }
            before = after;
        }
    }
    println!("Percent of processor time added, median of {ROUNDS} (quartiles)");
    for (index, client) in ["From a pod on the node", "From outside"].into_iter().enumerate() {
        println!("\n| {client} | {} |\n|---|---|---|---|", WORK.map(|(name, _)| name).join(" | "));
        for (tracer, samples) in TRACERS.iter().zip(&added) {
            let own = &samples[index * WORK.len()..][..WORK.len()];
            let cells: Vec<_> = own.iter().map(|samples| Spread::of(samples.clone()).to_string()).collect();
            println!("| {tracer} | {} |", cells.join(" | "));
        }
    }
    Ok(())
}

fn start(lab: &Lab, tracer: &str) -> Result<Process> {
    let node = lab.master1();
    match tracer {
        "tcpdump" => {
            let mut process = node.spawn(host::command("tcpdump")?.args(["-n", "-i", "any", "port", "30465"]))?;
            process.wait_for_stderr("listening on")?;
            Ok(process)
        }
        "nft monitor trace" => {
            let process = node.spawn(host::command("nft")?.args(["monitor", "trace"]))?;
            let chain = "chain c { type filter hook prerouting priority -350; tcp dport 30465 meta nftrace set 1; }";
            node.sh(&format!("echo 'table inet bench {{ {chain}; }}' | nft -f -; sleep 0.1"))?;
            Ok(process)
        }
        _ => {
            let flags: Vec<_> = ["--port", "30465"]
                .into_iter()
                .chain(tracer.split(' ').filter(|word| word.starts_with("--")))
                .collect();
            let process = watch::spawn(node, "json", &flags)?;
            if tracer.ends_with("attempt open") {
                lab.visit_dashboard()?;
            }
            // Its first listing of Services, or first diagnosis, is no cost of the traffic's.
            std::thread::sleep(Duration::from_millis(150));
            Ok(process)
        }
    }
}

/// The seconds that each work takes, with what the tracer's own process uses meanwhile.
fn measure(lab: &Lab, echo: &Echo, tracer: Option<&Process>) -> Result<Vec<f64>> {
    let used = || -> Result<Duration> {
        let own: Duration = clock_gettime(ClockId::ThreadCPUTime).try_into()?;
        Ok(own + tracer.map(cpu_time).transpose()?.unwrap_or_default())
    };
    let time = |(_, work): &(&str, Work)| {
        let before = used()?;
        work(echo)?;
        Ok((used()? - before).as_secs_f64())
    };
    let from = |client| lab.network.host(client)?.in_network(|| WORK.iter().map(time).collect::<Result<Vec<_>>>());
    Ok(CLIENTS.into_iter().map(from).collect::<Result<Vec<_>>>()?.concat())
}

fn ping_pong(echo: &Echo) -> Result<()> {
    let (mut client, mut server) = echo.connect()?;
    let mut byte = [0];
    for _ in 0..2000 {
        client.write_all(&byte)?;
        server.read_exact(&mut byte)?;
        server.write_all(&byte)?;
        client.read_exact(&mut byte)?;
    }
    Ok(())
}

fn bulk(echo: &Echo) -> Result<()> {
    let (mut client, mut server) = echo.connect()?;
    client.set_nodelay(true)?;
    let mut block = vec![0; 60_000];
    for _ in 0..1000 {
        client.write_all(&block)?;
        server.read_exact(&mut block)?;
    }
    Ok(())
}

fn connections(echo: &Echo) -> Result<()> {
    (0..400).try_for_each(|_| echo.connect().map(drop))
}
