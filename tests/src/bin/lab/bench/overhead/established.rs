//! What following established connections costs: in processor time, selected or not, and in memory.

use std::{env, fs, net::SocketAddr, thread, time::Duration};

use anyhow::{Context, Result};
use kptrace_lab::{
    Lab,
    cluster::Mode,
    host::{self, Process},
    load::Stream,
    network::plan::Node,
    watch,
};
use socket2::{Domain, SockRef, Socket, Type};

use super::{Fastest, Work, costs, routes::Route};
use crate::bench::tools::Echo;

const SAMPLES: usize = 5;
const ROUNDS: usize = 3;
/// Both use connections that are open already. The diagnosis of a new one would be charged to them too.
const WORKS: [Work; 2] = [Work::PingPong, Work::Bulk];
/// The first fits, and the second is past the limit.
const OPEN: [usize; 2] = [100_000, 140_000];

pub fn run() -> Result<()> {
    time()?;
    memory()
}

/// `KPTRACE_BEFORE` may name another build, to set beside this one.
fn time() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let routes: Vec<_> = Route::all(&mut lab)?.into_iter().skip(2).collect();
    let mut streams = super::connect(&routes)?;
    let (own, selected) = (watch::binary()?.display().to_string(), [0, 1].map(|it| Echo::NODE_PORT + it));
    let watch =
        |binary: &str, ports: &str| format!("{binary} watch --no-hooks --failures --output json --port {ports}");
    let mut tracers = vec![
        (
            "Selected, `tcpdump -i any -s 96`",
            format!("tcpdump -i any -s 96 -w /dev/null portrange {}-{}", selected[0], selected[1]),
        ),
        ("Selected, `kptrace watch --no-hooks`", watch(&own, &format!("{}-{}", selected[0], selected[1]))),
        ("Not selected", watch(&own, "9")),
    ];
    tracers.extend(env::var("KPTRACE_BEFORE").map(|before| ("Not selected, the other build", watch(&before, "9"))));
    let mut added = vec![vec![Vec::new(); routes.len() * WORKS.len()]; tracers.len()];
    for _ in 0..SAMPLES {
        let (mut untraced, mut traced) = (Fastest::default(), vec![Fastest::default(); tracers.len()]);
        for _ in 0..ROUNDS {
            untraced.lower_to(costs(&routes, &mut streams, &WORKS, None)?);
            for ((_, command), fastest) in tracers.iter().zip(&mut traced) {
                fastest.lower_to(costs(&routes, &mut streams, &WORKS, Some(&start(&lab, command)?))?);
                thread::sleep(Duration::from_millis(100));
            }
        }
        super::add_sample(&mut added, traced, &untraced);
    }
    println!("Percent of processor time added, median of {SAMPLES} (quartiles)");
    super::print(&routes, &WORKS, tracers.iter().map(|(name, _)| name.to_string()).collect(), &added);
    Ok(())
}

fn start(lab: &Lab, command: &str) -> Result<Process> {
    let mut words = command.split(' ');
    let mut process = lab.master1().spawn(host::command(words.next().context("there is no program")?)?.args(words))?;
    process.wait_for_stderr(if command.starts_with("tcpdump") { "listening on" } else { watch::READY })?;
    thread::sleep(Duration::from_millis(300));
    Ok(process)
}

/// Both ends close with resets that never leave them, so the node takes each connection for open.
fn memory() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let echoes: Vec<_> = Node::ALL.into_iter().map(|node| Echo::add_on(&mut lab, node)).collect::<Result<_>>()?;
    for name in ["client", "echo1", "echo2", "echo3"] {
        lab.network.host(name)?.sh("iptables-nft -A OUTPUT -p tcp --tcp-flags RST RST -j DROP")?;
    }
    let stream =
        Stream::start(lab.master1(), &format!("--failures --port {}-{}", Echo::NODE_PORT, Echo::NODE_PORT + 2))?;
    println!("\n| Open connections | The process | Its BPF maps |\n|---|---|---|");
    for (from, to) in [(0, OPEN[0]), (OPEN[0], OPEN[1])] {
        lab.client().in_network(|| {
            for number in from..to {
                let (echo, client) = (&echoes[number % 3], Socket::new(Domain::IPV4, Type::STREAM, None)?);
                client.bind(&SocketAddr::from(([0; 4], 2000 + (number / 3) as u16)).into())?;
                client.connect(&echo.address.into())?;
                SockRef::from(&echo.listener.accept()?.0).set_linger(Some(Duration::ZERO))?;
                client.set_linger(Some(Duration::ZERO))?;
                if number % 5 == 0 {
                    thread::sleep(Duration::from_millis(1));
                }
            }
            Ok(())
        })?;
        thread::sleep(Duration::from_secs(7));
        println!("| {to} | {:.0} MiB | {:.0} MiB |", stream.process.memory("VmRSS")?, maps_mebibytes(&stream.process)?);
    }
    println!("\nCounted as lost: {}", stream.stop()?.lost("connections"));
    Ok(())
}

fn maps_mebibytes(process: &Process) -> Result<f64> {
    let mut sizes = std::collections::BTreeMap::new();
    for descriptor in fs::read_dir(format!("/proc/{}/fdinfo", process.pid()))? {
        let info = fs::read_to_string(descriptor?.path()).unwrap_or_default();
        let field = |name| info.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok());
        sizes.extend(field("map_id:").zip(field("memlock:")));
    }
    Ok(sizes.values().sum::<u64>() as f64 / f64::from(1 << 20))
}
