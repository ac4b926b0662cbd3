//! An API server with simulated agents behind it: a hundred nodes, or nodes that fail in chosen ways.
//!
//! What they say is taken from the stored recording of real agents, with other names and numbers.

use std::{
    fs,
    io::{BufRead, BufReader, ErrorKind, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tungstenite::{Message, WebSocket, handshake::derive_accept_key, protocol::Role};

use crate::host::Host;

const RECORDING: &str = include_str!("../../recordings/cluster-1.kpt");
/// One attempt in so many is dropped by the pod's node.
pub const FAILURE_INTERVAL: u64 = 100;
const PAUSE: Duration = Duration::from_millis(20);
const CATCH_UP: Duration = Duration::from_millis(200);
/// As much as a kubelet copies at a time.
const FRAME: usize = 32 << 10;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Conduct {
    /// It takes attempts and sends them on to the next node that works.
    Works,
    /// It works, and calls itself another release.
    OtherRelease,
    OtherProtocol,
    Forbidden,
    Down,
    /// Its agent never says anything.
    Slow,
    NoPod,
    /// Its agent fails with an error that a terminal would obey.
    Shouts,
}

/// What each working node does once [`Simulation::go`] is called.
#[derive(Clone, Copy)]
pub struct Load {
    pub attempts: u64,
    pub a_second: f64,
}

pub struct Simulation {
    /// Its `$KUBECONFIG` names the server, which only it can reach.
    pub host: Host,
    plan: Arc<Plan>,
}

struct Plan {
    nodes: Vec<Conduct>,
    /// The nodes that work.
    ring: Vec<usize>,
    load: Load,
    started: OnceLock<Instant>,
    /// How many nodes have sent all their attempts.
    done: AtomicU64,
}

pub fn node_name(index: usize) -> String {
    format!("node{index:03}")
}

impl Simulation {
    /// The server's threads end with this process.
    pub fn start(nodes: Vec<Conduct>, load: Load) -> Result<Self> {
        let host = Host::new("laptop")?;
        host.ip("link set lo up")?;
        let listener = host.in_network(|| Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?))?;
        let kubeconfig = json!({
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab"}}],
            "clusters": [{"name": "lab", "cluster": {"server": format!("http://{}", listener.local_addr()?)}}],
        });
        fs::write(host.file("kubeconfig"), kubeconfig.to_string())?;
        let ring =
            (0..nodes.len()).filter(|index| matches!(nodes[*index], Conduct::Works | Conduct::OtherRelease)).collect();
        let plan = Arc::new(Plan { nodes, ring, load, started: OnceLock::new(), done: AtomicU64::new(0) });
        let shared = plan.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let plan = shared.clone();
                // An error is the client's leaving, or shows in what the client says.
                thread::spawn(move || plan.serve(stream).is_ok());
            }
        });
        Ok(Self { host, plan })
    }

    pub fn go(&self) -> Instant {
        *self.plan.started.get_or_init(Instant::now)
    }

    pub fn has_sent_all(&self) -> bool {
        self.plan.done.load(Relaxed) == self.plan.ring.len() as u64
    }
}

impl Plan {
    fn serve(&self, mut stream: TcpStream) -> Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let path = head.first().and_then(|line| line.split([' ', '?']).nth(1)).context("no request")?;
        let all = || self.nodes.iter().enumerate().map(|(index, conduct)| (node_name(index), *conduct));
        let list = |items: Vec<Value>| (200, json!({"metadata": {}, "items": items}));
        let refusal = |code: u16, message: &str| {
            (code, json!({"kind": "Status", "status": "Failure", "code": code, "message": message}))
        };
        let (code, body) = match all().position(|(node, _)| path.ends_with(&format!("/pods/on-{node}/exec"))) {
            Some(index) if self.nodes[index] == Conduct::Forbidden => refusal(403, "an admission webhook denies it"),
            Some(index) if self.nodes[index] == Conduct::Down => refusal(500, "error dialing backend"),
            Some(index) => {
                let key = head.iter().find_map(|line| line.strip_prefix("sec-websocket-key: ")).context("no key")?;
                let headers = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Protocol: v5.channel.k8s.io";
                let accept = derive_accept_key(key.as_bytes());
                write!(
                    stream,
                    "HTTP/1.1 101 Switching Protocols\r\n{headers}\r\nSec-WebSocket-Accept: {accept}\r\n\r\n"
                )?;
                stream.set_read_timeout(Some(PAUSE))?;
                return self.be_agent(index, Exec(WebSocket::from_raw_socket(stream, Role::Server, None)));
            }
            None if path.ends_with("/nodes") => {
                list(all().map(|(node, _)| json!({"metadata": {"name": node}})).collect())
            }
            None => list(all().filter(|(_, conduct)| *conduct != Conduct::NoPod).map(|(node, _)| pod(&node)).collect()),
        };
        let body = body.to_string();
        Ok(write!(stream, "HTTP/1.1 {code} -\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())?)
    }

    fn be_agent(&self, index: usize, mut exec: Exec) -> Result<()> {
        let hello = |protocol: u32, version: &str| {
            let mut hello = json!({"protocol": protocol, "version": version});
            // An agent that works understands every request. The first release names no edition.
            if self.nodes[index] == Conduct::Works {
                hello["edition"] = u32::MAX.into();
            }
            format!("{}\n", json!({"hello": hello}))
        };
        match self.nodes[index] {
            Conduct::Works => exec.send(STDOUT, &hello(1, env!("CARGO_PKG_VERSION")))?,
            Conduct::OtherRelease => exec.send(STDOUT, &hello(1, "0.0.9"))?,
            Conduct::OtherProtocol => return exec.end(STDOUT, &hello(99, "9.0.0")),
            Conduct::Shouts => return exec.end(STDERR, "kptrace: error: \x1b[2J\x1b]0;title\x07no BTF\n"),
            _ => loop {
                exec.orders()?;
            },
        }
        let mut script = Script::new(index, self)?;
        exec.send(STDOUT, &format!("{}\n{}\n", recorded(1, "coverage", |_| true)?, recorded(0, "status", |_| true)?))?;
        let (mut has_sent_all, mut is_stopped, mut reached) = (false, false, Duration::ZERO);
        while !is_stopped {
            let (orders, mut lines) = (exec.orders()?, String::new());
            if let Some(started) = self.started.get() {
                // Behind a slow client, catching up all at once would take any amount of memory.
                reached = started.elapsed().min(reached + CATCH_UP);
                let is_done = script.write_due(reached, self.load, &mut lines);
                self.done.fetch_add(u64::from(is_done && !std::mem::replace(&mut has_sent_all, is_done)), Relaxed);
            }
            for order in orders {
                is_stopped |= order["stop"].is_object();
                if order["ping"].is_number() {
                    let progress =
                        json!({"echo": order["ping"], "lag": {"secs": 0, "nanos": 0}, "clock": script.clock});
                    lines += &format!("{}\n", json!({"progress": progress}));
                }
            }
            exec.send(STDOUT, &lines)?;
        }
        exec.end(STDOUT, &format!("{}\n", recorded(0, "status", |status| status["event"] == "end")?))
    }
}

fn pod(node: &str) -> Value {
    json!({"metadata": {"name": format!("on-{node}")}, "spec": {"nodeName": node, "containers": []}, "status": {"phase": "Running"}})
}

/// The first such message of a node in the recording.
fn recorded(node: u64, kind: &str, is_it: impl Fn(&Value) -> bool) -> Result<Value> {
    static LINES: OnceLock<Vec<Value>> = OnceLock::new();
    let lines = LINES.get_or_init(|| RECORDING.lines().filter_map(|line| serde_json::from_str(line).ok()).collect());
    let found =
        lines.iter().find(|line| line["node"] == node && line["said"][kind].is_object() && is_it(&line["said"][kind]));
    Ok(found.with_context(|| format!("the recording has no such {kind}"))?["said"].clone())
}

/// One node's two streams of parts: as the entry of its own attempts, and as the pod's node of its neighbour's.
struct Script {
    clock: Value,
    tracks: Vec<Track>,
}

struct Track {
    /// Of a part, all but its id and sequence number; `None` for the closings.
    rest: Option<String>,
    /// Whether it has the attempts that fail, the others, or with `None` both.
    fails: Option<bool>,
    run: String,
    /// The node whose attempts these are.
    entry: u64,
    delay: Duration,
    next: u64,
}

impl Script {
    fn new(index: usize, plan: &Plan) -> Result<Self> {
        let (size, place) = (plan.ring.len(), plan.ring.iter().position(|it| *it == index).context("not in the ring")?);
        let (before, after) = (plan.ring[(place + size - 1) % size], plan.ring[(place + 1) % size]);
        let (mut tracks, mut clock) = (Vec::new(), Value::Null);
        for (recorded_node, entry, pod_node) in [(0, index, after), (1, before, index)] {
            let run = format!("n{index}r{recorded_node}");
            let track =
                |rest, fails, delay| Track { rest, fails, run: run.clone(), entry: entry as u64, delay, next: 0 };
            for (port, fails) in [(40001, false), (40004, true)] {
                let first = recorded(0, "attempt", |it| it["client"] == format!("192.168.50.100:{port}"))?;
                let mut part = recorded(recorded_node, "attempt", |it| it["sequence"] == first["attempt"]["sequence"])?
                    ["attempt"]
                    .take();
                part["pod"]["node"] = node_name(pod_node).into();
                clock = part["time"].clone();
                // An entry node waits a second before it says that nothing came back.
                let delay = Duration::from_secs(u64::from(fails && recorded_node == 0));
                tracks.push(track(Some(as_sent(part, fails)), Some(fails), delay));
            }
            tracks.push(track(None, None, Duration::from_secs(5)));
        }
        Ok(Self { clock, tracks })
    }

    /// Returns whether every part has been written.
    fn write_due(&mut self, elapsed: Duration, load: Load, lines: &mut String) -> bool {
        use std::fmt::Write;
        for track in &mut self.tracks {
            let due = ((elapsed.saturating_sub(track.delay).as_secs_f64() * load.a_second) as u64).min(load.attempts);
            for number in
                (track.next..due).filter(|it| track.fails.is_none_or(|fails| fails == (it % FAILURE_INTERVAL == 0)))
            {
                let (run, sequence) = (&track.run, track.entry * load.attempts + number);
                let _ = match &track.rest {
                    Some(rest) => {
                        writeln!(lines, r#"{{"attempt":{{"id":"{run}-{number}","sequence":{sequence},{rest}}}"#)
                    }
                    None => writeln!(lines, r#"{{"closed":{{"id":"{run}-{number}","syns":1}}}}"#),
                };
            }
            track.next = due;
        }
        self.tracks.iter().all(|track| track.rest.is_none() || track.next == load.attempts)
    }
}

/// The recording has headers and neighbouring rules, which an agent otherwise sends only with a failure.
fn as_sent(mut part: Value, fails: bool) -> String {
    let remove = |object: &mut Value, field: &str| _ = object.as_object_mut().map(|fields| fields.remove(field));
    ["id", "sequence"].iter().for_each(|field| remove(&mut part, field));
    if !fails {
        part["path"].as_array_mut().into_iter().flatten().for_each(|step| remove(step, "headers"));
        part["rule"].get_mut("neighbours").into_iter().for_each(|neighbours| *neighbours = json!([]));
    }
    part.to_string().split_off(1)
}

/// Kubernetes' streams over a WebSocket: each frame starts with the number of its stream.
struct Exec(WebSocket<TcpStream>);

impl Exec {
    fn send(&mut self, stream: u8, text: &str) -> Result<()> {
        Ok(text
            .as_bytes()
            .chunks(FRAME)
            .try_for_each(|chunk| self.0.send(Message::binary([&[stream], chunk].concat())))?)
    }

    /// Waits a little for some.
    fn orders(&mut self) -> Result<Vec<Value>> {
        match self.0.read() {
            Ok(Message::Binary(frame)) => Ok(serde_json::Deserializer::from_slice(frame.get(1..).unwrap_or_default())
                .into_iter()
                .flatten()
                .collect()),
            Ok(Message::Close(_)) => bail!("the client has left"),
            Err(tungstenite::Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => Ok(Vec::new()),
            other => other.map(|_| Vec::new()).context("cannot read orders"),
        }
    }

    /// Closing with orders unread would reset the connection, so the client closes first.
    fn end(mut self, stream: u8, last: &str) -> Result<()> {
        self.send(stream, last)?;
        self.send(3, r#"{"status":"Success"}"#)?;
        while self.orders().is_ok() {}
        Ok(())
    }
}
