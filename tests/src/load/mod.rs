//! A few failures among much other traffic. Tests run each trial slowly, and a benchmark at its full rate.

mod stream;
mod traffic;

use std::{ops::Range, thread, time::Duration};

use anyhow::{Result, ensure};
pub use stream::{Stream, Tally};
pub use traffic::{Acceptor, RawSyns, connect_and_reset, forget_closed_connections, paced};
use traffic::{SPOOFED, start_connecting};

use crate::{
    Lab,
    cluster::{
        Mode,
        objects::{Pod, Service},
    },
    network::plan::{CLIENT, Node},
};

const NODE_PORT: u16 = 30100;
/// The source ports of the connections that fail, below the ephemeral range.
const FAILING: Range<u16> = 20_000..20_020;
const FAILING_PORTS: &str = "20000:20019";
const CHANGE_INTERVAL: Duration = Duration::from_millis(500);
/// Long enough for the last failing connection to send its SYN again.
const RETRANSMISSION: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trial {
    /// The client drops the SYN-ACKs of the failing connections, among healthy ones.
    RepliesLost,
    /// A rule drops their SYNs.
    Dropped,
    /// The same, while one of the three endpoints leaves or comes back twice a second.
    DroppedWhileEndpointsChange,
    /// The same, among a scanner's SYNs, which all have one sequence number and are dropped too.
    DroppedAmongScan,
    /// The same, among a flood's SYNs, which each have their own.
    DroppedAmongFlood,
}

pub struct Outcome {
    trial: Trial,
    /// Besides the failing connections.
    pub sent: u64,
    pub a_second: f64,
    pub tally: Tally,
    pub peak_mebibytes: f64,
}

impl Trial {
    /// Sends `count` other connections or SYNs, at `a_second`. `flags` are for the watch.
    pub fn run(self, mode: Mode, flags: &str, count: u32, a_second: u32) -> Result<Outcome> {
        let mut lab = Lab::start(mode)?;
        let _servers = add_service(&mut lab)?;
        match self {
            Self::RepliesLost => {
                lab.client().sh(&format!("iptables -I INPUT -p tcp --dport {FAILING_PORTS} -j DROP"))?
            }
            // A SYN that FORWARD drops leaves no conntrack entry.
            _ => lab.master1().sh(&format!(
                "iptables -I FORWARD -s {SPOOFED} -j DROP
                 iptables -I FORWARD -s {} -p tcp --sport {FAILING_PORTS} -j DROP",
                CLIENT.v4
            ))?,
        };
        let stream = Stream::start(lab.master1(), &format!("--port {NODE_PORT} --failures {flags}"))?;
        let client = lab.client().clone();
        let mut raw = RawSyns::new(&client, (Node::Master1.addresses().v4, NODE_PORT))?;
        let (to, mut failing, mut ports) = (Node::Master1.port(NODE_PORT), Vec::new(), FAILING);
        let each = |number| {
            if number % (count / FAILING.len() as u32) == 0 {
                failing.extend(ports.next().map(|port| start_connecting(port, to)).transpose()?);
            }
            match self {
                Self::DroppedAmongScan => raw.send(number, 1),
                Self::DroppedAmongFlood => raw.send(number, RawSyns::sequence(number)),
                _ => connect_and_reset(to),
            }
        };
        let a_second = thread::scope(|scope| {
            let sending = scope.spawn(|| client.in_network(|| paced(count, a_second, each)));
            let mut ready = true;
            while self == Self::DroppedWhileEndpointsChange && !sending.is_finished() {
                ready = !ready;
                lab.apply_pod(Pod { ready, ..pod(Node::Master3) })?;
                thread::sleep(CHANGE_INTERVAL);
            }
            sending.join().unwrap_or_else(|why| std::panic::resume_unwind(why))
        })?;
        // A watch that is still behind must account for every SYN too.
        if !self.are_others_dropped() {
            thread::sleep(RETRANSMISSION);
        }
        drop(failing);
        let peak_mebibytes = stream.process.memory("VmHWM")?;
        Ok(Outcome { trial: self, sent: count.into(), a_second, peak_mebibytes, tally: stream.stop()? })
    }

    fn cause(self) -> &'static str {
        if self == Self::RepliesLost { "reply-lost" } else { "firewall-drop" }
    }

    fn are_others_dropped(self) -> bool {
        matches!(self, Self::DroppedAmongScan | Self::DroppedAmongFlood)
    }
}

fn pod(node: Node) -> Pod {
    Pod { name: format!("busy{}", node.number()), app: "busy".into(), node, serves: false, ..Pod::default() }
}

/// One pod on each node, behind one NodePort.
fn add_service(lab: &mut Lab) -> Result<Vec<Acceptor>> {
    let mut servers = Vec::new();
    for node in Node::ALL {
        lab.apply_pod(pod(node))?;
        servers.push(Acceptor::start(lab.network.host(&pod(node).name)?)?);
    }
    let (name, app) = ("busy".into(), "busy".into());
    lab.apply_service(Service { name, app, node_port: NODE_PORT, cluster_ip: 20, ipv6: false, ..Service::default() })?;
    lab.sync()?;
    [lab.master1(), lab.client()].into_iter().try_for_each(forget_closed_connections)?;
    Ok(servers)
}

impl Outcome {
    /// The attempts of the failing connections that have the right cause. It should be one for each.
    pub fn found(&self) -> usize {
        let failures = self.tally.failures.iter();
        failures.filter(|(client, cause)| is_failing(client) && cause.code == self.trial.cause()).count()
    }

    /// The dropped SYNs of a scan or flood that were given that cause.
    pub fn others_explained(&self) -> usize {
        self.tally.failures.len() - self.found() - self.wrong().count()
    }

    /// The causes that are wrong, or that a healthy connection was given.
    pub fn wrong(&self) -> impl Iterator<Item = &(stream::Client, stream::Cause)> {
        self.tally.failures.iter().filter(|(client, cause)| {
            cause.code != self.trial.cause() || !is_failing(client) && !self.trial.are_others_dropped()
        })
    }

    /// What was sent, less what was followed or counted as lost. A failing connection may be both, if its first
    /// SYN was turned away.
    pub fn unaccounted(&self) -> i64 {
        (self.sent + FAILING.len() as u64) as i64 - (self.tally.attempts + self.tally.lost("syns")) as i64
    }

    pub fn require_exact(&self) -> Result<()> {
        let (found, wrong, lost) = (self.found(), Vec::from_iter(self.wrong().take(3)), &self.tally.lost);
        ensure!(found == FAILING.len() && wrong.is_empty(), "found {found} failures; wrong: {wrong:?}; lost: {lost:?}");
        ensure!(self.unaccounted() == 0, "{} attempts are unaccounted for; lost: {lost:?}", self.unaccounted());
        let (explained, dropped) =
            (self.others_explained() as u64, self.sent * u64::from(self.trial.are_others_dropped()));
        ensure!(explained + self.tally.lost("syns") >= dropped, "{explained} of {dropped} drops were explained");
        Ok(())
    }
}

fn is_failing(client: &stream::Client) -> bool {
    client.ip == CLIENT.v4 && FAILING.contains(&client.port)
}
