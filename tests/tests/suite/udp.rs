//! UDP flows over time, and what must hold for all of them. A single datagram's faults are scenarios.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab, Options,
    client::{Dial, Sees},
    cluster::Mode,
    dns::{self, Dns, DnsServer},
    host::{FILES, Host},
    network::plan::Node,
    scenario::pattern,
    udp::{self, Behaviour, QUESTION},
    wait,
    watch::{self, Output, RECORDING, Watch},
};
use nfq::{Queue, Verdict};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    stream::{METRICS, events, metric},
    support::*,
};

tests![
    a_long_flow_has_one_record_through_its_faults,
    a_fast_stream_gives_few_events_and_its_fault_is_found,
    no_name_and_no_other_payload_is_kept,
    a_selection_covers_both_protocols_unless_narrowed,
    a_reply_to_a_selected_port_is_no_flow,
    a_clash_is_told_from_one_that_the_kernel_resolves,
    two_nodes_name_the_rule_that_drops_the_tunnel,
    the_stream_and_the_metrics_do_not_wait_for_a_flow_to_end,
];

const STATSD: u16 = 8125;
const DNS_PORT: [&str; 2] = ["--port", "30053"];

pub fn lab_with(dns: Dns, proxied: &[Node]) -> Result<Lab> {
    let mut lab = Lab::with(&Options::new(Mode::IptablesNft, proxied))?;
    dns.apply(&mut lab)?;
    lab.sync().map(|()| lab)
}

fn node_port() -> SocketAddr {
    Node::Master1.port(dns::NODE_PORT)
}

/// Runs `work` while the client sends from one socket, for a minute at most.
fn while_sending<T>(client: &Host, to: SocketAddr, pause: Duration, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (socket, is_done) = (client.in_network(|| udp::connect(0, to))?, AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            for id in (0..Duration::from_mins(1).div_duration_f32(pause) as u32).take_while(|_| !is_done.load(Relaxed))
            {
                // An ICMP error for an earlier datagram fails one send.
                let _ = socket.send(&udp::query(id as u16, 0));
                thread::sleep(pause);
            }
        });
        let result = work();
        is_done.store(true, Relaxed);
        result
    })
}

fn only(expected: Value) -> impl Fn(&Output) -> Result<()> {
    move |output| pattern::require(&expected, output.only_attempt()?)
}

fn revisions(output: &Output) -> usize {
    output.records.iter().filter(|record| record["type"] == "attempt").count()
}

/// The flow is older than the watch, and is not DNS.
fn a_long_flow_has_one_record_through_its_faults() -> Result<()> {
    let mut lab = lab_with(Dns { port: STATSD, ..Dns::default() }, &[Node::Master1])?;
    lab.freeze(Node::Master1)?;
    let (master1, master2) = (lab.master1(), lab.node(Node::Master2));
    let output = while_sending(lab.client(), node_port(), Duration::from_millis(150), || {
        let mut watch = Watch::start(master1, &[&DNS_PORT[..], &["--write", RECORDING]].concat())?;
        watch.wait_until(only(answered()))?;
        master1.sh("iptables -I FORWARD -p udp --dport 8125 -j DROP")?;
        watch.wait_until(only(
            json!({"cause": {"code": "firewall-drop"}, "rule": {"chain": "FORWARD", "position": 1}}),
        ))?;
        master1.sh("iptables -D FORWARD 1")?;
        watch.wait_until(only(
            json!({"outcome": "answered", "cause": null, "notes": [{"code": "earlier-datagram-failed"}]}),
        ))?;
        master2.sh("iptables -I INPUT -p udp --dport 8472 -j DROP")?;
        let cause = json!({"code": "no-reply", "certainty": "inferred"});
        watch.conclude(only(json!({"cause": cause, "udp": {"expects_reply": "earlier-reply"}})))
    })?;
    ensure!(revisions(&output) <= 8, "four stories took {} records", revisions(&output));
    output.require_schema()?;
    output.require_same_replay(master1)
}

/// IPv6 has no number for each datagram, so there only the buffer tells one from the next.
fn a_fast_stream_gives_few_events_and_its_fault_is_found() -> Result<()> {
    let sink = Dns { node: Node::Master1, port: STATSD, server: DnsServer::Lab(Behaviour::Silent), ..Dns::default() };
    let mut lab = lab_with(sink, &[Node::Master1])?;
    lab.freeze(Node::Master1)?;
    let node = lab.master1();
    for (ip, iptables) in Node::Master1.addresses().both().into_iter().zip(["iptables", "ip6tables"]) {
        let file = format!("{FILES}/{iptables}.kpt");
        let mut watch = Watch::start(node, &[&DNS_PORT[..], &["--write", &file]].concat())?;
        let output = while_sending(lab.client(), (ip, dns::NODE_PORT).into(), Duration::from_millis(1), || {
            watch.wait_until(only(json!({"outcome": "unanswered", "cause": null})))?;
            node.sh(&format!("{iptables} -I FORWARD -p udp --dport 8125 -j DROP"))?;
            watch.conclude(only(json!({"cause": {"code": "firewall-drop"}, "rule": {"chain": "FORWARD"}})))
        })?;
        let sent = output.only_attempt()?["udp"]["datagrams"].as_u64().context("it has no count")?;
        let recording = fs::read_to_string(node.file(&format!("{iptables}.kpt")))?;
        let followed = recording.lines().filter(|line| line.contains(r#""selected":true"#)).count() as u64;
        ensure!(followed > 0 && followed * 2 < sent, "{followed} of the first {sent} datagrams were followed");
    }
    Ok(())
}

fn no_name_and_no_other_payload_is_kept() -> Result<()> {
    let host = lone_host()?;
    let watch = Watch::start(&host, &["--no-api", "--port", "53,8125", "--write", RECORDING])?;
    let [dns, other] = [0xd15c_u16, 0xbeef].map(|id| udp::query(id, 0));
    host.in_network(|| {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        Ok(socket.send_to(&dns, (Ipv4Addr::LOCALHOST, 53))? + socket.send_to(&other, (Ipv4Addr::LOCALHOST, STATSD))?)
    })?;
    let output = watch.conclude(|output| {
        ensure!(output.attempts().len() == 2, "there are not two flows");
        output
            .attempts()
            .into_iter()
            .try_for_each(|it| pattern::require(&json!({"cause": {"code": "no-listener"}}), it))
    })?;
    // A capture has every byte that the probes have copied of a step.
    host.sh(&format!("{} replay {RECORDING} --output pcapng > ~/capture", watch::binary()?.display()))?;
    let capture = fs::read(host.file("capture"))?;
    let has = |bytes: &[u8]| capture.windows(bytes.len()).any(|window| window == bytes);
    ensure!(has(&dns[..12]), "DNS's header is missing");
    ensure!(!has(&QUESTION[..4]) && !has(&other[..4]), "more than DNS's header was read");
    let ids =
        host.sh("tshark -r ~/capture --enable-protocol communityid -Y 'udp && !icmp' -T fields -e communityid")?;
    for id in output.attempts().into_iter().map(|attempt| attempt["community_id"].as_str().unwrap_or("none")) {
        ensure!(ids.lines().any(|line| line == id), "tshark does not find the flow {id} among {ids}");
    }
    Ok(())
}

fn a_selection_covers_both_protocols_unless_narrowed() -> Result<()> {
    let lab = lab_with(Dns::default(), &[Node::Master1])?;
    let cases = [
        (&[][..], json!(["udp", "tcp"])),
        (&["--protocol", "tcp"], json!(["tcp"])),
        (&["--protocol", "UDP"], json!(["udp"])),
    ];
    let watches: Vec<_> = cases.iter().map(|(flags, _)| Watch::start(lab.master1(), flags)).collect::<Result<_>>()?;
    Dial::udp(node_port()).expect(lab.client(), &Sees::greeting(dns::POD))?;
    lab.visit_dashboard()?;
    watches.into_iter().zip(cases).try_for_each(|(watch, (_, expected))| {
        let has_just_those = |output: &Output| {
            let seen = Value::from_iter(output.attempts().into_iter().map(|attempt| attempt["protocol"].clone()));
            ensure!(seen.as_array().map(Vec::len) == expected.as_array().map(Vec::len), "{seen} is not {expected}");
            pattern::require(&expected, &seen)
        };
        watch.conclude(has_just_those).map(drop)
    })
}

/// Masquerading may give a client any port, that of a NodePort too.
fn a_reply_to_a_selected_port_is_no_flow() -> Result<()> {
    let lab = lab_with(Dns { port: STATSD, ..Dns::default() }, &[Node::Master1])?;
    lab.master1().sh("iptables -t nat -I POSTROUTING -p udp --dport 8125 -j MASQUERADE --to-ports 30465")?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    Dial::udp(node_port()).expect(lab.client(), &Sees::greeting(dns::POD))?;
    let visit = lab.visit_dashboard()?;
    watch.conclude(|output| require_attempts(output, &[visit.source_port], &answered())).map(drop)
}

/// A queue after the nat chains holds two datagrams before either entry is confirmed, which a race does only by chance.
fn a_clash_is_told_from_one_that_the_kernel_resolves() -> Result<()> {
    let mut lab = lab_with(Dns::default(), &[Node::Master1])?;
    lab.freeze(Node::Master1)?;
    // Not every kernel has nftables' own queue statement, and iptables has no chain that late.
    lab.master1().sh("iptables -t mangle -N hold
         iptables -t mangle -A hold -j NFQUEUE --queue-num 7
         nft 'add chain ip mangle late { type filter hook postrouting priority 200; }'
         nft add rule ip mangle late udp dport 53 jump hold
         nft add table ip race
         nft 'add chain ip race out { type nat hook postrouting priority 90; }'
         nft add rule ip race out udp dport 53 udp sport 20001-20002 snat to 10.32.1.0:5000")?;
    let mut queue = lab.master1().in_network(|| Ok(Queue::open().and_then(|mut it| it.bind(7).map(|()| it))?))?;
    queue.set_nonblocking(true);
    let flags = |flag| [&DNS_PORT[..], &[flag]].concat();
    let watches =
        [Watch::start(lab.master1(), &flags("--force-hooks"))?, Watch::start(lab.master1(), &flags("--no-hooks"))?];
    let sockets: Vec<_> = [20001, 20002, 20003]
        .map(|port| lab.client().in_network(|| udp::connect(port, node_port())))
        .into_iter()
        .collect::<Result<_>>()?;
    for pair in [[0, 1], [2, 2]] {
        let mut held = Vec::new();
        for (id, index) in (1..).zip(pair) {
            sockets[index].send(&udp::query(id, 0))?;
            held.push(wait::until("the queue to get it", || Ok(queue.recv().ok()))?);
        }
        for mut message in held {
            message.set_verdict(Verdict::Accept);
            queue.verdict(message)?;
        }
    }
    let flow = |port: u16, rest: Value| json!({"client": {"port": port}, "cause": rest});
    let expected =
        [flow(20001, Value::Null), flow(20002, json!({"code": "conntrack-clash"})), flow(20003, Value::Null)];
    let has_each = |output: &Output| {
        let flows = Value::from_iter(output.attempts().into_iter().cloned());
        expected.iter().try_for_each(|flow| pattern::require(&json!([flow]), &flows))
    };
    watches.into_iter().try_for_each(|watch| watch.conclude(has_each).map(drop))
}

fn two_nodes_name_the_rule_that_drops_the_tunnel() -> Result<()> {
    let lab = lab_with(Dns::default(), &[Node::Master1])?;
    let (master1, master2) = (lab.master1(), lab.node(Node::Master2));
    master2.sh("iptables -I INPUT -p udp --dport 8472 -j DROP")?;
    let flags = ["--service", dns::SERVICE, "--write", RECORDING];
    let watches = [Watch::start(master1, &flags)?, Watch::start(master2, &flags)?];
    Dial::udp(node_port()).expect(lab.client(), &Sees::Timeout)?;
    for (watch, code) in watches.into_iter().zip(["no-reply", "firewall-drop"]) {
        watch.conclude(only(json!({"cause": {"code": code}})))?;
    }
    fs::copy(master2.file("watch.kpt"), master1.file("other.kpt"))?;
    let merged = Output::of(&watch::replay(master1, &[RECORDING, &format!("{FILES}/other.kpt"), "--output", "json"])?)?;
    let cause = json!({"code": "firewall-drop", "node": "master2"});
    only(
        json!({"cause": cause, "rule": {"chain": "INPUT", "position": 1}, "hops": [{"node": "master1"}, {"node": "master2"}]}),
    )(&merged)
}

fn the_stream_and_the_metrics_do_not_wait_for_a_flow_to_end() -> Result<()> {
    let lab = lab_with(Dns { node: Node::Master1, server: DnsServer::None, ..Dns::default() }, &[Node::Master1])?;
    let mut stream =
        watch::spawn(lab.master1(), "ecs", &[&DNS_PORT[..], &["--failures", "--metrics", METRICS]].concat())?;
    while_sending(lab.client(), node_port(), Duration::from_millis(100), || {
        let failed = r#"kptrace_udp_flows_total{namespace="kube-system",service="kube-dns",outcome="refused",cause="target-port-closed"}"#;
        wait::until("the event", || Ok((!stream.stdout().is_empty()).then_some(())))?;
        ensure!(metric(lab.master1(), failed)? == 1, "the flow is not counted");
        ensure!(metric(lab.master1(), "kptrace_attempts_total")? == 0, "it is counted as TCP");
        Ok(())
    })?;
    stream.signal(Signal::TERM)?;
    ensure!(stream.wait()?.success(), "{}", stream.log());
    let events = events(&stream.stdout_text())?;
    ensure!(events.len() == 1, "one flow gave {events:?}");
    pattern::require(
        &json!({"network": {"transport": "udp", "iana_number": "17"}, "event": {"outcome": "failure"}}),
        &events[0],
    )
}
