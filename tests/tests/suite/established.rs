//! Connections that fail after their handshake, each beside one that only looks as if it did.

use std::{
    env, fs,
    io::{self, Write},
    net::{SocketAddr, TcpStream},
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab,
    cluster::{
        Mode,
        objects::{Pod, Service},
    },
    established::{self, Database, Ends, NAME, NODE_PORT, abort, receive, send},
    host::FILES,
    network::plan::Node,
    scenario::pattern::{self, require_words},
    wait,
    watch::{self, Output, RECORDING, Watch},
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    ports::Run,
    stream::{METRICS, events, metric},
    support::*,
};

tests![
    a_narrow_switch_port_is_a_black_hole,
    check_and_why_measure_the_mtu,
    a_firewall_that_drops_too_big_errors_is_named,
    a_stray_segment_resets_a_connection,
    a_lost_entry_resets_a_connection,
    a_pod_that_has_left_stops_answering,
    a_firewall_has_no_rule_for_established_traffic,
    a_rule_breaks_a_connection_that_is_older_than_the_watch,
    a_server_that_never_reads_is_counted_once,
    a_reset_is_a_note_that_says_who_sent_it,
    two_nodes_name_the_rule_that_stalls_a_connection,
    ordinary_busy_traffic_gets_no_cause,
];

const DB_PORT: [&str; 2] = ["--port", "30500"];
const FULL_SEGMENTS: usize = 20_000;
/// Longer than a stall takes to be told.
const STALL: Duration = Duration::from_millis(3200);

pub struct Rig {
    pub lab: Lab,
    pub database: Database,
}

impl Rig {
    pub fn new(mode: Mode, node: Node) -> Result<Self> {
        let mut lab = Lab::start(mode)?;
        let database = Database::start(&mut lab, NAME, node)?;
        // A veth passes an offloaded packet whatever its MTU.
        for host in [lab.client(), &database.host] {
            host.sh("ethtool -K eth0 tso off gso off")?;
        }
        Ok(Self { lab, database })
    }

    pub fn connect(&self) -> Result<Ends> {
        self.database.connect(self.lab.client(), node_port())
    }

    pub fn watch(&self) -> Result<Watch> {
        Watch::start(self.lab.master1(), &[&DB_PORT[..], &["--write", RECORDING]].concat())
    }

    /// Requires just these causes, each on the connection with that client's port, and what holds for every watch.
    pub fn conclude(&self, watch: Watch, expected: &[(u16, Value)]) -> Result<Output> {
        let output = watch.conclude(|output| require_causes(output, expected))?;
        if let Some(kept) = env::var_os("KPTRACE_KEEP") {
            let name = expected.first().and_then(|(_, record)| record["cause"]["code"].as_str()).unwrap_or("none");
            fs::copy(self.lab.master1().file("watch.kpt"), Path::new(&kept).join(format!("established-{name}.kpt")))?;
        }
        output.require_schema()?;
        output.require_no_cause_taken_back()?;
        output.require_same_replay(self.lab.master1()).map(|()| output)
    }

    fn run_fix(&self, watch: &mut Watch, expected: &[(u16, Value)]) -> Result<()> {
        watch.wait_until(|output| require_causes(output, expected))?;
        let output = watch.output()?;
        let command = output.attempts().into_iter().find_map(|attempt| attempt["cause"]["fix"]["command"].as_str());
        self.lab.master1().sh(command.context("there is no command to run")?).map(drop)
    }
}

fn node_port() -> SocketAddr {
    Node::Master1.port(NODE_PORT)
}

pub fn late(code: &str, direction: &str) -> Value {
    json!({"outcome": "answered", "cause": {"code": code, "phase": "established", "direction": direction}})
}

fn with(mut record: Value, field: &str, value: Value) -> Value {
    record[field] = value;
    record
}

fn require_causes(output: &Output, expected: &[(u16, Value)]) -> Result<()> {
    let failed: Vec<_> = output.attempts().into_iter().filter(|attempt| !attempt["cause"].is_null()).collect();
    for (port, record) in expected {
        let found = failed.iter().find(|attempt| attempt["client"]["port"] == *port);
        pattern::require(record, found.with_context(|| format!("port {port} has no cause"))?)?;
    }
    ensure!(failed.len() == expected.len(), "{} records have a cause, and not {}", failed.len(), expected.len());
    Ok(())
}

fn narrow_switch_port() -> Result<Rig> {
    let rig = Rig::new(Mode::IptablesNft, Node::Master2)?;
    rig.lab.network.host("lan")?.ip("link set master2 mtu 1400").map(|()| rig)
}

/// Of the server's data only the short end arrives, which leaves a gap.
fn a_narrow_switch_port_is_a_black_hole() -> Result<()> {
    let rig = narrow_switch_port()?;
    let mut watch = rig.watch()?;
    let [upload, download, small] = [rig.connect()?, rig.connect()?, rig.connect()?];
    upload.exchange(1000)?;
    send(&upload.client, FULL_SEGMENTS)?;
    send(&download.server, 3000)?;
    small.exchange(1000)?;
    let expected = [
        (upload.client_port()?, late("mtu-black-hole", "request")),
        (download.client_port()?, late("mtu-black-hole", "reply")),
    ];
    rig.run_fix(&mut watch, &expected)?;
    receive(&upload.server, FULL_SEGMENTS)?;
    let recovered = with(expected[0].1.clone(), "notes", json!([{"code": "recovered"}]));
    let output = rig.conclude(watch, &[(expected[0].0, recovered), expected[1].clone()])?;
    ensure!(output.attempts().len() == 3, "an attempt that was open has not been revised");
    require_words(&pattern::text(&json!(output.attempts())), &["lost had 1450 bytes", "passed had 1052", "MTU to 1280"])
}

/// The switch leaves four bytes more for a VLAN tag.
fn check_and_why_measure_the_mtu() -> Result<()> {
    let mut rig = narrow_switch_port()?;
    rig.lab.apply_pod(Pod { name: "front".into(), app: "front".into(), node: Node::Master1, ..Pod::default() })?;
    let run = |words: &str, status, line: Value| {
        Run::as_root(rig.lab.master1(), &format!("{words} --output json"))?.require(status, json!([line])).map(drop)
    };
    let (check, why) = ("check --port 30500", "why pod/front svc/db -n kube-system");
    let cause = json!({"status": "critical", "cause": {"code": "mtu-black-hole", "certainty": "observed"}});
    run(check, 0, json!({"status": "ok"}))?;
    run(&format!("{check} --mtu"), 2, cause.clone())?;
    run(&format!("{why} --mtu"), 2, with(cause, "culprit", json!({"from": "master1", "to": "master2"})))?;
    require_words(
        &rig.lab.master1().sh(&format!("{} {check} --mtu || true", watch::binary()?.display()))?,
        &["those of 1355 to 1450 vanish", "MTU to 1354"],
    )?;
    // The node now tells the pod that its packets are too big.
    rig.lab.master1().ip("link set flannel.1 mtu 1350")?;
    rig.lab.node(Node::Master2).ip("link set flannel.1 mtu 1350")?;
    run(&format!("{check} --mtu"), 0, json!({"status": "ok"}))?;
    run(&format!("{why} --mtu"), 0, json!({"status": "ok"}))
}

fn a_firewall_that_drops_too_big_errors_is_named() -> Result<()> {
    let mut rig = Rig::new(Mode::IptablesNft, Node::Master2)?;
    rig.lab.freeze(Node::Master1)?;
    rig.lab.master1().ip("link set flannel.1 mtu 1300")?;
    let mut watch = rig.watch()?;
    let discovers = rig.database.connect(rig.lab.client(), (Node::Master1.addresses().v6, NODE_PORT).into())?;
    rig.lab.master1().sh("iptables -A OUTPUT -p icmp -j DROP")?;
    let blocked = rig.connect()?;
    send(&blocked.client, FULL_SEGMENTS)?;
    established::transfer(&discovers.client, &discovers.server, FULL_SEGMENTS)?;
    let rule = json!({"chain": "OUTPUT", "text": "-A OUTPUT -p icmp -j DROP"});
    let expected = [(blocked.client_port()?, with(late("too-big-blocked", "request"), "rule", rule))];
    rig.run_fix(&mut watch, &expected)?;
    receive(&blocked.server, FULL_SEGMENTS)?;
    rig.conclude(watch, &expected).map(drop)
}

/// With masquerading the node's own TCP gets the segment, and without it the client's.
fn a_stray_segment_resets_a_connection() -> Result<()> {
    let mut rig = Rig::new(Mode::Nftables, Node::Master2)?;
    rig.lab.apply_pod(Pod { name: "front".into(), app: "front".into(), node: Node::Master1, ..Pod::default() })?;
    let mut watch = Watch::start(rig.lab.master1(), &["--service", "kube-system/db", "--write", RECORDING])?;
    let inside = rig.database.connect(rig.lab.network.host("front")?, "10.96.0.50:443".parse()?)?;
    let mut expected = Vec::new();
    for ends in [rig.connect()?, inside] {
        rig.database.send_stray(&ends, 1 << 30)?;
        ensure!(receive(&ends.server, 1).is_err_and(|error| error.to_string().contains("reset")), "it was not reset");
        expected.push((ends.client_port()?, late("conntrack-invalid", "reply")));
    }
    rig.run_fix(&mut watch, &expected)?;
    let survivor = rig.connect()?;
    rig.database.send_stray(&survivor, 1 << 30)?;
    thread::sleep(STALL);
    survivor.exchange(1)?;
    rig.conclude(watch, &expected).map(drop)
}

fn a_lost_entry_resets_a_connection() -> Result<()> {
    let mut rig = Rig::new(Mode::IptablesNft, Node::Master1)?;
    rig.lab.apply_service(Service {
        name: "local".into(),
        node_port: 30501,
        cluster_ip: 51,
        local: true,
        ..established::service()
    })?;
    rig.lab.sync()?;
    let old = rig.connect()?;
    let watch = Watch::start(rig.lab.master1(), &["--port", "30500,30501", "--write", RECORDING])?;
    let [picked_up, strict, pushed] = [rig.connect()?, rig.connect()?, rig.connect()?];
    // Without masquerading, a new entry translates it just as the old one did.
    let survivor = rig.database.connect(rig.lab.client(), Node::Master1.port(30501))?;
    let breaks = |ends: &Ends, end, direction| {
        let port = ends.client_port()?;
        send(end, 10)?;
        ensure!(receive(end, 1).is_err_and(|error| error.to_string().contains("reset")), "it was not reset");
        Ok((port, late("conntrack-lost", direction)))
    };
    // No acknowledgement is still to be sent.
    thread::sleep(Duration::from_millis(300));
    rig.lab.master1().sh("conntrack -F 2> /dev/null")?;
    survivor.exchange(10)?;
    let mut expected =
        vec![breaks(&picked_up, &picked_up.client, "request")?, breaks(&pushed, &pushed.server, "reply")?];
    rig.lab.master1().sh("sysctl net.netfilter.nf_conntrack_tcp_loose=0")?;
    expected.extend([breaks(&strict, &strict.client, "request")?, breaks(&old, &old.client, "request")?]);
    rig.conclude(watch, &expected).map(drop)
}

fn a_pod_that_has_left_stops_answering() -> Result<()> {
    let mut rig = Rig::new(Mode::IptablesNft, Node::Master2)?;
    let watch = rig.watch()?;
    let (hangs, goes_on) = (rig.connect()?, rig.connect()?);
    rig.lab.apply_pod(Pod { app: "retired".into(), ..established::pod(NAME, Node::Master2) })?;
    rig.lab.apply_pod(established::pod("successor", Node::Master3))?;
    rig.lab.sync()?;
    goes_on.exchange(FULL_SEGMENTS)?;
    rig.database.host.ip("link set eth0 down")?;
    send(&hangs.client, FULL_SEGMENTS)?;
    let expected = with(late("endpoint-gone", "request"), "pod", json!({"name": NAME}));
    rig.conclude(watch, &[(hangs.client_port()?, expected)]).map(drop)
}

/// The client sends no data, so only the last ACK of its handshake is dropped.
fn a_firewall_has_no_rule_for_established_traffic() -> Result<()> {
    let mut rig = Rig::new(Mode::IptablesNft, Node::Master2)?;
    rig.lab.freeze(Node::Master1)?;
    rig.lab.master1().sh(
        "iptables -F FORWARD; iptables -A FORWARD -p tcp --tcp-flags SYN SYN -j ACCEPT; iptables -P FORWARD DROP",
    )?;
    let mut watch = rig.watch()?;
    let connect = || rig.lab.client().in_network(|| Ok(TcpStream::connect(node_port())?));
    let (silent, talking) = (connect()?, connect()?);
    send(&talking, 100)?;
    let record = with(late("firewall-drop", "request"), "rule", json!({"chain": "FORWARD", "policy": true}));
    let expected = [(silent.local_addr()?.port(), record.clone()), (talking.local_addr()?.port(), record)];
    rig.run_fix(&mut watch, &expected)?;
    rig.database.listener.accept()?;
    rig.conclude(watch, &expected).map(drop)
}

fn a_rule_breaks_a_connection_that_is_older_than_the_watch() -> Result<()> {
    let mut rig = Rig::new(Mode::IptablesNft, Node::Master1)?;
    rig.lab.freeze(Node::Master1)?;
    let [dropped, rejected, in_pod, lossy] = [rig.connect()?, rig.connect()?, rig.connect()?, rig.connect()?];
    let from = |ends: &Ends| anyhow::Ok(format!("-p tcp -m conntrack --ctorigsrcport {}", ends.client_port()?));
    rig.lab.master1().sh(&format!(
        "iptables -I FORWARD {} --ctdir REPLY -j DROP
         iptables -I FORWARD {} -j REJECT --reject-with tcp-reset
         iptables -I FORWARD {} --ctdir ORIGINAL -m length --length 100: -m quota --quota 400 -j DROP",
        from(&dropped)?,
        from(&rejected)?,
        from(&lossy)?
    ))?;
    rig.database
        .host
        .sh(&format!("iptables-nft -I INPUT -p tcp --sport {} -j DROP", in_pod.server.peer_addr()?.port()))?;
    let watch = rig.watch()?;
    send(&dropped.server, 100)?;
    send(&rejected.client, 100)?;
    send(&in_pod.client, 100)?;
    lossy.exchange(100)?;
    let record = |code, direction, chain: &str| {
        with(with(late(code, direction), "rule", json!({"chain": chain})), "syns", json!(0))
    };
    let expected = [
        (dropped.client_port()?, record("firewall-drop", "reply", "FORWARD")),
        (rejected.client_port()?, record("firewall-reject", "request", "FORWARD")),
        (in_pod.client_port()?, record("firewall-drop", "request", "INPUT")),
    ];
    thread::sleep(STALL);
    rig.conclude(watch, &expected).map(drop)
}

/// Writes until the other end's buffer is full, and its own.
fn fill(mut end: &TcpStream) -> Result<()> {
    end.set_write_timeout(Some(Duration::from_millis(300)))?;
    let error =
        std::iter::repeat_with(|| end.write(&[0; 1 << 16])).find_map(Result::err).context("it took everything")?;
    ensure!(error.kind() == io::ErrorKind::WouldBlock, error);
    Ok(())
}

/// A client that does not read has only paused.
fn a_server_that_never_reads_is_counted_once() -> Result<()> {
    let rig = Rig::new(Mode::IptablesNft, Node::Master2)?;
    let node = rig.lab.master1();
    let (watch, mut stream) =
        (rig.watch()?, watch::spawn(node, "ecs", &[&DB_PORT[..], &["--metrics", METRICS]].concat())?);
    let (stuck, paused) = (rig.connect()?, rig.connect()?);
    fill(&paused.server)?;
    fill(&stuck.client)?;
    let expected = with(late("receive-buffer-full", "request"), "pod", json!({"name": NAME}));
    rig.conclude(watch, &[(stuck.client_port()?, expected)])?;
    let failures =
        r#"kptrace_established_failures_total{namespace="kube-system",service="db",cause="receive-buffer-full"}"#;
    wait::until("the metric", || Ok((metric(node, failures)? == 1).then_some(())))?;
    let port = stuck.client_port()?;
    abort(stuck.client)?;
    wait::until("both attempts to be counted", || Ok((metric(node, "kptrace_attempts_total")? == 2).then_some(())))?;
    stream.signal(Signal::TERM)?;
    ensure!(stream.wait()?.success(), "{}", stream.log());
    let events = events(&stream.stdout_text())?;
    let own: Vec<_> = events.iter().filter(|event| event["source"]["port"] == port).collect();
    let [failure, handshake] = own[..] else { anyhow::bail!("the connection has these events: {own:?}") };
    pattern::require(
        &json!({"event": {"outcome": "failure"}, "kptrace": {"cause": {"phase": "established"}}}),
        failure,
    )?;
    pattern::require(&json!({"event": {"outcome": "success"}, "network": failure["network"]}), handshake)?;
    ensure!(failure["event"]["id"] != handshake["event"]["id"], "both events have one id");
    Ok(())
}

fn a_reset_is_a_note_that_says_who_sent_it() -> Result<()> {
    let rig = Rig::new(Mode::IptablesNft, Node::Master2)?;
    let old = rig.connect()?;
    let watch = rig.watch()?;
    let [checker, closed, cut] = [rig.connect()?, rig.connect()?, rig.connect()?];
    let expected = [
        (old.client_port()?, "The server's application"),
        (checker.client_port()?, "The client's application"),
        (closed.client_port()?, "no longer has a socket"),
        (cut.client_port()?, "something beyond this node"),
    ];
    old.exchange(1)?;
    abort(old.server)?;
    abort(checker.client)?;
    drop(closed.server);
    send(&closed.client, 10)?;
    rig.lab.node(Node::Master2).sh(&format!(
        "iptables -I FORWARD -p tcp --sport {} -j REJECT --reject-with tcp-reset; sysctl net.ipv4.ip_default_ttl=200",
        cut.server.peer_addr()?.port()
    ))?;
    send(&cut.client, 10)?;
    let output = watch.conclude(|output| {
        require_causes(output, &[])?;
        expected.iter().try_for_each(|(port, words)| {
            let attempt = output
                .attempts()
                .into_iter()
                .find(|it| it["client"]["port"] == *port)
                .context("a record is missing")?;
            pattern::require(&json!({"outcome": "answered", "notes": [{"code": "reset"}]}), attempt)?;
            require_words(&pattern::text(&attempt["notes"]), &[words])
        })
    })?;
    output.require_same_replay(rig.lab.master1())
}

fn two_nodes_name_the_rule_that_stalls_a_connection() -> Result<()> {
    let rig = Rig::new(Mode::IptablesNft, Node::Master2)?;
    let (master1, master2, old) = (rig.lab.master1(), rig.lab.node(Node::Master2), rig.connect()?);
    let flags = ["--service", "kube-system/db", "--write", RECORDING];
    let mut watches = [Watch::start(master1, &flags)?, Watch::start(master2, &flags)?];
    let new = rig.connect()?;
    master2.sh("iptables -I FORWARD -p tcp --dport 8443 -j DROP")?;
    send(&old.client, 10)?;
    send(&new.client, 10)?;
    for (watch, code) in watches.iter_mut().zip(["no-reply", "firewall-drop"]) {
        let both = json!([late(code, "request"), late(code, "request")]);
        watch.wait_until(|output| pattern::require(&both, &json!(output.attempts())))?;
    }
    watches.into_iter().try_for_each(|watch| watch.stop(Signal::TERM, |_| Ok(())).map(drop))?;
    fs::copy(master2.file("watch.kpt"), master1.file("other.kpt"))?;
    let merged = Output::of(&watch::replay(master1, &[RECORDING, &format!("{FILES}/other.kpt"), "--output", "json"])?)?;
    let record = json!({
        "cause": {"code": "firewall-drop", "phase": "established", "node": "master2"},
        "rule": {"chain": "FORWARD", "position": 1},
        "hops": [{"node": "master1"}, {"node": "master2"}],
    });
    require_causes(&merged, &[(old.client_port()?, record.clone()), (new.client_port()?, record)])
        .with_context(|| merged.records.iter().map(|record| format!("{record}\n")).collect::<String>())
}

/// Bulk transfers over a link that loses packets, aborts from both ends, slow readers, and a rollout.
fn ordinary_busy_traffic_gets_no_cause() -> Result<()> {
    const SECONDS: u64 = 6;
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let first = Database::start(&mut lab, NAME, Node::Master2)?;
    lab.master1().sh(
        "iptables -t mangle -I FORWARD -m length --length 200: -m statistic --mode random --probability 0.005 -j DROP",
    )?;
    let watch = Watch::start(lab.master1(), &[&DB_PORT[..], &["--failures"]].concat())?;
    let (client, is_done) = (lab.client().clone(), AtomicBool::new(false));
    let is_going = || !is_done.load(Relaxed);
    thread::scope(|scope| {
        let serve = |database: Database| {
            scope.spawn(move || -> Result<()> {
                database.listener.set_nonblocking(true)?;
                while is_going() {
                    match database.listener.accept() {
                        Ok((stream, _)) => _ = scope.spawn(move || talk(stream, false)),
                        Err(_) => thread::sleep(Duration::from_millis(2)),
                    }
                }
                Ok(())
            })
        };
        serve(first);
        let visit = || client.in_network(|| Ok(TcpStream::connect(node_port())?)).map(|stream| talk(stream, true));
        let clients =
            [(); 4].map(|()| scope.spawn(move || (0..2000).take_while(|_| is_going()).map(|_| visit()).collect()));
        let rollout = (|| {
            thread::sleep(Duration::from_secs(SECONDS / 2));
            serve(Database::start(&mut lab, "successor", Node::Master1)?);
            lab.apply_pod(Pod { ready: false, terminating: true, ..established::pod(NAME, Node::Master2) })?;
            thread::sleep(Duration::from_secs(SECONDS / 2));
            anyhow::Ok(())
        })();
        is_done.store(true, Relaxed);
        let visits = clients.into_iter().map(|client| client.join().expect("no client panics"));
        let visits: usize = visits.map(|visits: Result<Vec<()>>| Ok(visits?.len())).sum::<Result<_>>()?;
        ensure!(visits > 40, "only {visits} connections were made");
        rollout
    })?;
    thread::sleep(STALL);
    watch.conclude(|output| require_causes(output, &[])).map(drop)
}

/// The client's first byte, which is by its port, says how the connection goes. An error is the other end's reset.
fn talk(mut stream: TcpStream, is_client: bool) {
    const BULK: usize = 300_000;
    let _ = (|| {
        stream.set_read_timeout(Some(wait::PATIENCE))?;
        let mut plan = [(stream.local_addr()?.port() / 2 % 7) as u8];
        if is_client { stream.write_all(&plan) } else { io::Read::read_exact(&mut stream, &mut plan) }?;
        match (plan[0], is_client) {
            (0, true) | (1, false) | (2 | 5, true) | (3, false) => send(&stream, BULK),
            (0, false) | (1, true) => receive(&stream, BULK),
            (2, false) | (3, true) => receive(&stream, BULK / 10),
            (4, true) | (6, false) => abort(stream),
            (5, false) => {
                thread::sleep(Duration::from_millis(400));
                receive(&stream, BULK)
            }
            _ => receive(&stream, 1),
        }
    })();
}
