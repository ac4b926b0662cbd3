//! A million SYNs with tuples of their own, at the silent master, faster than they can be read.

use std::{
    net::{Ipv4Addr, SocketAddr},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::Result;
use etherparse::PacketBuilder;
use kptrace_lab::{
    Lab,
    cluster::Mode,
    network::plan::{NODE_PORT, Node},
};
use socket2::{Domain, Protocol, Socket, Type};

use super::{
    drop_report::silence_master1,
    tools::{Stream, memory},
};

const SYNS: u32 = 1_000_000;
const IPPROTO_RAW: i32 = 255;

pub fn run() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    // A SYN that FORWARD drops leaves no conntrack entry, whose limit is machine-wide.
    silence_master1(&mut lab)?;
    let log = kernel_log()?;
    let stream = Stream::start(lab.master1(), &format!("--port {NODE_PORT}"))?;
    let target = Node::Master1.addresses().v4;
    let raw =
        lab.client().in_network(|| Ok(Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::from(IPPROTO_RAW)))?))?;
    let (started, mut syn) = (Instant::now(), Vec::new());
    for number in 0..SYNS {
        let source = Ipv4Addr::new(198, 51, 100, 1 + (number / 50_000) as u8);
        let (port, sequence) = (10_000 + (number % 50_000) as u16, number.wrapping_mul(0x9e37_79b1));
        syn.clear();
        PacketBuilder::ipv4(source.octets(), target.octets(), 64)
            .tcp(port, NODE_PORT, sequence, 1024)
            .syn()
            .write(&mut syn, &[])?;
        raw.send_to(&syn, &SocketAddr::from((target, 0)).into())?;
    }
    let rate = f64::from(SYNS) / started.elapsed().as_secs_f64();
    std::thread::sleep(Duration::from_secs(2));
    let peak = memory(&stream.process, "VmHWM")?;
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
