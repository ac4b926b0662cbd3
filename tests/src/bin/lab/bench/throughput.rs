//! What a healthy attempt costs kptrace, live and in a replay. Three pods are behind one NodePort, two of them over VXLAN.

use std::{
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use kptrace_lab::{
    Lab,
    cluster::{
        Mode,
        objects::{Pod, Service},
    },
    host::command,
    load::{self, Acceptor},
    network::plan::Node,
};
use rustix::time::{ClockId, clock_gettime};

use super::tools::{Spread, Stream, builds, cpu_time, forget_closed_connections};

pub const NODE_PORT: u16 = 30100;
const CONNECTIONS: u32 = 20_000;
const A_SECOND: u32 = 5000;
const SAMPLES: usize = 3;
const FLAGS: [&str; 3] = ["--failures", "--failures --metrics 127.0.0.1:9469", ""];

pub fn run() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let _servers = serve(&mut lab)?;
    println!("Medians of {SAMPLES} (quartiles), each of {CONNECTIONS} connections\n");
    println!(
        "| Build | `watch --output json` | A second | kptrace, µs each | The client, µs each | Share, % | Peak memory, MiB |"
    );
    println!("|---|---|---|---|---|---|---|");
    for flags in FLAGS {
        for (name, binary) in builds()? {
            let samples = (0..SAMPLES).map(|_| sample(&lab, &binary, flags)).collect::<Result<Vec<_>>>()?;
            let column = |index: usize| Spread::of(samples.iter().map(|sample| sample[index]).collect()).to_string();
            println!("| {name} | `{flags}` | {} |", [0, 1, 2, 3, 4].map(column).join(" | "));
        }
    }
    println!("\n| Build | Bytes recorded for each | Replayed to JSON on one core, a second |\n|---|---|---|");
    for (name, binary) in builds()? {
        let (node, path) = (lab.master1(), lab.master1().file("recording"));
        sample(&lab, &binary, "--failures --write ~/recording")?;
        let replay = |_| {
            let script = format!("taskset -c 0 {} replay ~/recording --output json > /dev/null", binary.display());
            let started = Instant::now();
            let mut process = node.spawn(command("sh")?.args(["-c", &script]))?;
            let (status, ended) = process.wait_timed()?;
            ensure!(status.success(), "the replay failed\n{}", process.log());
            Ok(f64::from(CONNECTIONS) / (ended - started).as_secs_f64())
        };
        let rates = Spread::of((0..5).map(replay).collect::<Result<_>>()?);
        println!("| {name} | {} | {rates} |", fs::metadata(&path)?.len() / u64::from(CONNECTIONS));
        fs::remove_file(path)?;
    }
    Ok(())
}

pub fn serve(lab: &mut Lab) -> Result<Vec<Acceptor>> {
    let name = |node: Node| format!("busy{}", node.number());
    for node in Node::ALL {
        lab.apply_pod(Pod { name: name(node), app: "busy".into(), node, serves: false, ..Pod::default() })?;
    }
    let (app, node_port) = ("busy".into(), NODE_PORT);
    lab.apply_service(Service { name: "busy".into(), app, node_port, cluster_ip: 20, ..Service::default() })?;
    lab.sync()?;
    [lab.master1(), lab.client()].into_iter().try_for_each(forget_closed_connections)?;
    let start = |node: Node| {
        forget_closed_connections(lab.network.host(&node.to_string())?)?;
        Acceptor::start(lab.network.host(&name(node))?)
    };
    Node::ALL.into_iter().map(start).collect()
}

/// The table's columns. The client's time includes the kernel's work for its packets, and so the probes'.
fn sample(lab: &Lab, binary: &Path, flags: &str) -> Result<[f64; 5]> {
    let stream = Stream::of_build(binary, lab.master1(), &format!("--port {NODE_PORT} {flags}"))?;
    thread::sleep(Duration::from_millis(300));
    let idle = cpu_time(&stream.process)?;
    let (rate, of_client) = lab.client().in_network(|| {
        let (mut spent, now) = (Duration::ZERO, || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)));
        let rate = load::paced(CONNECTIONS, A_SECOND, |_| {
            let before = now()?;
            load::connect_and_reset(Node::Master1.port(NODE_PORT))?;
            spent += now()? - before;
            Ok(())
        })?;
        Ok((rate, spent))
    })?;
    thread::sleep(Duration::from_millis(300));
    let (own, peak) = (cpu_time(&stream.process)? - idle, stream.process.memory("VmHWM")?);
    let tally = stream.stop()?;
    let counted = tally.attempts + tally.lost("syns");
    ensure!(counted == u64::from(CONNECTIONS), "{counted} connections of {CONNECTIONS} were counted");
    let [own, of_client] = [own, of_client].map(|time| time.as_secs_f64() * 1e6 / f64::from(CONNECTIONS));
    Ok([rate, own, of_client, own / of_client * 100.0, peak])
}
