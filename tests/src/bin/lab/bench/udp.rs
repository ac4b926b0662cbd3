//! What a fast UDP stream costs, selected or not, and whether many DNS queries are all accounted for.

use std::{
    fs,
    net::{Ipv4Addr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use kptrace_lab::{
    Lab,
    cluster::{
        Mode,
        objects::{Pod, Service},
    },
    host::Process,
    network::plan::Node,
    udp,
};

use super::tools::{Spread, Stream, cpu_time};

const SAMPLES: usize = 9;
const TURNS: usize = 2000;
const BATCH: u32 = 32;
const QUERIES: u32 = 50_000;
const QUERIES_A_SECOND: u32 = 10_000;

/// A UDP Service whose pod's socket this process holds, so that one thread can be both ends.
struct Sink {
    node_port: u16,
    server: UdpSocket,
    client: UdpSocket,
}

impl Sink {
    fn add(lab: &mut Lab, number: u8, node: Node, port: u16) -> Result<Self> {
        let (name, node_port) = (format!("sink{number}"), 30200 + u16::from(number));
        lab.apply_pod(Pod { name: name.clone(), app: name.clone(), node, serves: false, ..Pod::default() })?;
        let service = Service { name: name.clone(), app: name.clone(), protocol: "UDP".into(), ..Service::default() };
        lab.apply_service(Service { node_port, port, target_port: port, cluster_ip: 30 + number, ..service })?;
        lab.sync()?;
        let server = lab.network.host(&name)?.in_network(|| Ok(UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))?))?;
        server.set_read_timeout(Some(Duration::from_secs(5)))?;
        let client = lab.client().in_network(|| udp::connect(0, Node::Master1.port(node_port)))?;
        Ok(Self { node_port, server, client })
    }

    fn time_batch(&self) -> Result<Duration> {
        let (started, mut datagram) = (Instant::now(), [0; 64]);
        for _ in 0..BATCH {
            self.client.send(&datagram)?;
            self.server.recv(&mut datagram)?;
        }
        Ok(started.elapsed())
    }
}

pub fn run() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    streams(&mut lab)?;
    queries(&mut lab)
}

/// The sinks take turns, and each one's cost is that of its fastest batch, plus a share of the watch's own time.
fn costs(sinks: &[Sink], watch: Option<&Process>) -> Result<Vec<f64>> {
    let (mut fastest, used) = (vec![Duration::MAX; sinks.len()], || watch.map_or(Ok(Duration::ZERO), cpu_time));
    let (before, started) = (used()?, Instant::now());
    for _ in 0..TURNS {
        for (sink, fastest) in sinks.iter().zip(&mut fastest) {
            *fastest = sink.time_batch()?.min(*fastest);
        }
    }
    let own_share = used()?.saturating_sub(before).div_duration_f64(started.elapsed());
    Ok(fastest.iter().map(|time| time.as_secs_f64() * (1.0 + own_share) / f64::from(BATCH)).collect())
}

fn streams(lab: &mut Lab) -> Result<()> {
    let places = (0..).zip([Node::Master1, Node::Master1, Node::Master2, Node::Master2]);
    let sinks: Vec<_> = places.map(|(number, node)| Sink::add(lab, number, node, 8125)).collect::<Result<_>>()?;
    let (mut samples, mut events) = (vec![vec![Vec::new(); 4]; 2], Vec::new());
    for _ in 0..SAMPLES {
        let untraced = costs(&sinks, None)?;
        let stream = Stream::start(lab.master1(), "--port 9")?;
        let idle = costs(&sinks, Some(&stream.process))?;
        stream.stop()?;
        lab.master1().sh("rm -f ~/recording")?;
        let stream = Stream::start(
            lab.master1(),
            &format!("--port {},{} --write ~/recording", sinks[1].node_port, sinks[3].node_port),
        )?;
        let busy = costs(&sinks, Some(&stream.process))?;
        stream.stop()?;
        events.push(fs::read_to_string(lab.master1().file("recording"))?.matches(r#"{"seen""#).count() as f64);
        for (samples, first) in samples.iter_mut().zip([0, 2]) {
            let added = |cost: f64, base: f64| (cost / base - 1.0) * 100.0;
            // Each sink is set against itself, since two pods are never quite alike.
            let (unselected, selected) = (busy[first] / untraced[first], busy[first + 1] / untraced[first + 1]);
            let row = [
                1e-3 / untraced[first],
                added(idle[first], untraced[first]),
                added(unselected, 1.0),
                added(selected, unselected),
            ];
            samples.iter_mut().zip(row).for_each(|(samples, value)| samples.push(value));
        }
    }
    println!("Median of {SAMPLES} (quartiles)\n");
    println!(
        "| Route | Thousands a second, untraced | % added to unselected | The same beside a selected stream | % more for the selected |"
    );
    println!("|---|---|---|---|---|");
    for (name, samples) in ["To a pod of the node", "Over VXLAN"].iter().zip(samples) {
        println!(
            "| {name} | {} |",
            Vec::from_iter(samples.into_iter().map(|it| Spread::of(it).to_string())).join(" | ")
        );
    }
    println!("\nEvents for {} selected datagrams: {}\n", 2 * TURNS * BATCH as usize, Spread::of(events));
    Ok(())
}

fn queries(lab: &mut Lab) -> Result<()> {
    let sink = Sink::add(lab, 9, Node::Master1, 53)?;
    println!(
        "| Queries | A second | Answered | Reported otherwise | Counted as lost | Lost events or records | kptrace's CPU for each | Peak memory |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for _ in 0..3 {
        lab.master1().sh("conntrack -F 2> /dev/null")?;
        let stream = Stream::start(lab.master1(), &format!("--port {}", sink.node_port))?;
        let (started, idle) = (Instant::now(), cpu_time(&stream.process)?);
        lab.client().in_network(|| {
            let mut buffer = [0; 64];
            for number in 0..QUERIES {
                let client = udp::connect(10_000 + number as u16, Node::Master1.port(sink.node_port));
                // The port may be one of the other sinks' clients'.
                let client = client
                    .or_else(|_| udp::connect(5000 + number as u16 % 5000, Node::Master1.port(sink.node_port)))?;
                client.send(&udp::query(number as u16, 0))?;
                let (length, from) = sink.server.recv_from(&mut buffer)?;
                buffer[2] |= 0x80;
                sink.server.send_to(&buffer[..length], from)?;
                client.recv(&mut buffer)?;
                if number % 20 == 0 {
                    thread::sleep(
                        (Duration::from_secs(1) * number / QUERIES_A_SECOND).saturating_sub(started.elapsed()),
                    );
                }
            }
            Ok(())
        })?;
        let rate = f64::from(QUERIES) / started.elapsed().as_secs_f64();
        thread::sleep(Duration::from_secs(1));
        let (peak, each) = (stream.process.memory("VmHWM")?, (cpu_time(&stream.process)? - idle) / QUERIES);
        let tally = stream.stop()?;
        let answered = tally.outcomes.get("answered").copied().unwrap_or(0);
        let (otherwise, lost, others) =
            (tally.reported() - answered, tally.lost("syns"), tally.lost("events") + tally.lost("records"));
        println!(
            "| {QUERIES} | {rate:.0} | {answered} | {otherwise} | {lost} | {others} | {each:.0?} | {peak:.0} MiB |"
        );
    }
    Ok(())
}
