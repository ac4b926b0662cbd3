//! How large recordings get.

use std::{fs, net::TcpListener, thread, time::Duration};

use anyhow::{Result, ensure};
use kptrace_lab::{Lab, cluster::Mode, load, network::plan::Node};

use super::{
    throughput::{NODE_PORT, serve},
    tools::Stream,
};

const A_SECOND: u32 = 1000;
const LISTENERS: u16 = 2000;

pub fn run() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let _servers = serve(&mut lab)?;
    println!("| Healthy attempts, {A_SECOND} a second | `--write` | Bytes | MB a day |\n|---|---|---|---|");
    for (seconds, file, flags) in
        [(6, "all.kpt", ""), (6, "all.kpt.zst", ""), (120, "flight.kpt.zst", "--keep failures")]
    {
        let stream = Stream::start(lab.master1(), &format!("--port {NODE_PORT} --failures --write ~/{file} {flags}"))?;
        let (count, connect) = (seconds * A_SECOND, |_| load::connect_and_reset(Node::Master1.port(NODE_PORT)));
        lab.client().in_network(|| load::paced(count, A_SECOND, connect))?;
        ensure!(stream.stop()?.attempts == u64::from(count), "some attempts were lost");
        let bytes = fs::metadata(lab.master1().file(file))?.len();
        println!(
            "| {count} | `{file} {flags}` | {bytes} | {:.1} |",
            bytes as f64 / f64::from(seconds) * 86_400.0 / 1e6
        );
    }
    among_listeners(&lab)
}

/// Each connection goes to a new listener, so the node's list of them is read again each time.
fn among_listeners(lab: &Lab) -> Result<()> {
    const CONNECTIONS: u16 = 50;
    let node = lab.master1();
    let listen = |port| node.in_network(|| Ok(TcpListener::bind(Node::Master1.port(port))?));
    let mut listeners = (20_000..20_000 + LISTENERS).map(listen).collect::<Result<Vec<_>>>()?;
    let stream = Stream::start(node, "--port 19000-19999 --write ~/listeners.kpt")?;
    for port in 19_000..19_000 + CONNECTIONS {
        listeners.push(listen(port)?);
        lab.client().in_network(|| load::connect_and_reset(Node::Master1.port(port)))?;
        thread::sleep(Duration::from_millis(200));
    }
    stream.stop()?;
    let bytes = fs::metadata(node.file("listeners.kpt"))?.len();
    println!("\n{CONNECTIONS} connections to a node with {LISTENERS} listeners take {bytes} bytes");
    Ok(())
}
