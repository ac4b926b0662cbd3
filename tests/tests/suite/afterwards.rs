//! What is left when the moment has passed: totals, times, and recordings that stay small.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener, UdpSocket},
};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab, Options,
    client::{Dial, Sees},
    cluster::{Mode, objects::Pod},
    host::Host,
    network::plan::{DASHBOARD, Node},
    scenario::pattern::{self, require_words},
    wait,
    watch::{self, Output, RECORDING, Watch},
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

tests![
    one_bad_endpoint_shows_in_every_total,
    a_slow_handshake_says_where_its_time_went,
    flight_recorders_that_are_killed_replay_together,
    a_long_fact_is_recorded_once,
];

const FLIGHT: &str = "/run/lab/night.kpt.zst";

fn totals(host: &Host, arguments: &[&str]) -> Result<Value> {
    let printed = watch::replay(host, &[arguments, &["--summary", "--output", "json"]].concat())?.stdout_text();
    Ok(serde_json::from_str(&printed)?)
}

/// Most of these handshakes are diagnosed by a precedent, so each must still have its own port and its own endpoint.
fn one_bad_endpoint_shows_in_every_total() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    lab.apply_pod(Pod { name: "near".into(), node: Node::Master1, ..Pod::default() })?;
    lab.apply_pod(Pod { name: "dead".into(), node: Node::Master1, serves: false, ..Pod::default() })?;
    lab.sync()?;
    let (node, watch) = (lab.master1(), Watch::start(lab.master1(), &with_port(&["--write", RECORDING]))?);
    let (mut text, mut ticket) = (watch::spawn(node, "text", &PORT)?, watch::spawn(node, "markdown", &PORT)?);
    let connect = |_| Dial::to(Node::Master1.node_port()).connect(wait::PATIENCE, wait::PATIENCE);
    let seen = lab.client().in_network(|| {
        (0..150).map(|number| connect(number).map(|it| (it.source_port, it.saw))).collect::<Result<Vec<_>>>()
    })?;
    let output = watch.conclude(|output| {
        let attempts = output.attempts();
        ensure!(attempts.len() == seen.len(), "there are {} attempts", attempts.len());
        seen.iter().try_for_each(|(port, saw)| {
            let path = json!({"client": {"port": port}});
            let expected = match saw {
                Sees::Greeting(pod) => json!({"pod": {"name": pod}, "cause": null}),
                _ => json!({"pod": {"name": "dead"}, "cause": {"code": "target-port-closed"}}),
            };
            let mut own = attempts.iter().filter(|attempt| pattern::require(&path, attempt).is_ok());
            ensure!(
                own.any(|it| pattern::require(&expected, it).is_ok() && it["path"][0]["source"]["port"] == *port),
                "no attempt from {port} is {expected}"
            );
            Ok(())
        })
    })?;
    output.require_same_replay(node)?;
    ensure!(fs::read_to_string(node.file("watch.kpt"))?.contains(r#"{"handshake":"#), "no handshake was compacted");

    let failed = seen.iter().filter(|(_, saw)| *saw == Sees::Refused).count();
    watch::conclude_text(&mut text, "ANSWERED")?;
    let of_pod = format!("(pod dead on master1): {failed} of {failed} failed (target-port-closed)");
    require_words(&text.stderr_text(), &[&format!("{failed} of 150 failed"), &of_pod, "p99"])?;
    let of_pod = format!("(pod dead on master1) | {failed} | {failed} |");
    require_words(
        &watch::conclude_text(&mut ticket, "")?,
        &["# kptrace summary", "master1: kptrace 0.", &of_pod, "#### Fix"],
    )?;
    let only = json!({"attempts": failed, "causes": [{"code": "target-port-closed", "attempts": failed}]});
    pattern::require(&only, &totals(node, &[RECORDING, "--cause", "target-port-closed"])?)?;
    pattern::require(&json!({"attempts": 150, "failures": failed}), &totals(node, &[RECORDING, "--since", "1h"])?)?;
    pattern::require(&json!({"attempts": 0}), &totals(node, &[RECORDING, "--until", "1h"])?)
}

fn a_slow_handshake_says_where_its_time_went() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let watch = Watch::start(lab.master1(), &with_port(&["--slower-than", "100ms", "--write", RECORDING]))?;
    lab.visit_dashboard()?;
    // The switch's port to master2 gets a queue of over half a second.
    lab.network.host("lan")?.sh("tc qdisc add dev master2 root tbf rate 40kbit burst 1600 limit 20000")?;
    let slow = lab.client().in_network(|| {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        (0..3).try_for_each(|_| socket.send_to(&[0; 1400], Node::Master2.port(9)).map(drop))?;
        Dial::to(Node::Master1.node_port()).connect(wait::PATIENCE, wait::PATIENCE)
    })?;
    let output = watch.conclude(|output| {
        let own = output.attempts().into_iter().find(|attempt| attempt["client"]["port"] == slow.source_port);
        let words = pattern::text(&own.context("the slow attempt is not shown")?["notes"]);
        require_words(
            &words,
            &["between the SYN being queued for eth0 and the SYN-ACK arriving on eth0", "on the network"],
        )
    })?;
    output.require_schema()?;
    ensure!(
        output.attempts().iter().all(|it| it["reply_microseconds"].as_u64() > Some(100_000)),
        "a quick one is shown"
    );
    let text =
        |flags: &[&str]| anyhow::Ok(watch::replay(lab.master1(), &[&[RECORDING], flags].concat())?.stdout_text());
    ensure!(text(&[])?.matches(" ms").count() == 2 && text(&["--slower-than", "1m"])?.is_empty(), "{}", text(&[])?);
    require_words(&text(&["--slower-than", "100ms", "--failures"])?, &["Slow The answer took"])
}

fn flight_recorders_that_are_killed_replay_together() -> Result<()> {
    let lab = Lab::with(&Options::new(Mode::IptablesNft, &[Node::Master1, Node::Master3]))?;
    let (first, third) = (lab.master1(), lab.node(Node::Master3));
    third.sh("iptables -I FORWARD -p tcp --dport 8443 -j REJECT --reject-with tcp-reset")?;
    let flags = with_port(&["--failures", "--write", FLIGHT, "--keep", "failures", "--rotate", "1MB"]);
    let watches = [Watch::start(first, &flags)?, Watch::start(third, &flags)?];
    (0..40).try_for_each(|_| lab.visit_dashboard().map(drop))?;
    let refused = lab.connect(Node::Master3.node_port(), &Sees::Refused)?;
    for ((node, attempts), mut watch) in [(first, 40), (third, 1)].into_iter().zip(watches) {
        let piece = node.file("night.000001.kpt.zst");
        wait::until("the file to have all", || {
            Ok((piece.metadata()?.len() > 0 && totals(node, &[FLIGHT])?["attempts"] == attempts).then_some(()))
        })?;
        watch.process.signal(Signal::KILL)?;
        watch.process.wait()?;
        ensure!(piece.metadata()?.len() < 4000, "it has {} bytes", piece.metadata()?.len());
    }
    fs::copy(third.file("night.000001.kpt.zst"), first.file("third.zst"))?;
    let both = [FLIGHT, "/run/lab/third.zst"];
    let expected = json!({
        "nodes": [{"node": "master1"}, {"node": "master3"}],
        "attempts": 41,
        "causes": [{"code": "firewall-reject", "culprit": {"node": "master3"}, "attempts": 1}],
    });
    pattern::require(&expected, &totals(first, &both)?)?;
    let replayed = Output::of(&watch::replay(first, &[&both[..], &["--output", "json"]].concat())?)?;
    replayed.require_schema()?;
    require_words(&replayed.stderr, &["cut short"])?;
    require_attempts(&replayed, &[refused.source_port], &json!({"rule": {"chain": "FORWARD", "position": 1}}))?;

    // The next watch goes on with the next piece.
    let watch = Watch::start(first, &flags)?;
    lab.connect(Node::Master1.node_port(), &Sees::greeting(DASHBOARD))?;
    watch.stop(Signal::TERM, |_| Ok(()))?;
    pattern::require(&json!({"attempts": 41, "failures": 0}), &totals(first, &[FLIGHT])?)
}

fn a_long_fact_is_recorded_once() -> Result<()> {
    let host = lone_host()?;
    let listen = |port: u16| host.in_network(|| Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, port))?));
    let mut listeners = (10_000..10_400).map(listen).collect::<Result<Vec<_>>>()?;
    let mut watch = Watch::start(&host, &with_port(&["--no-api", "--write", RECORDING]))?;
    let mut sizes = Vec::new();
    for count in 1..=12 {
        listeners.push(listen(20_000 + count)?);
        Dial::to((Ipv4Addr::LOCALHOST, 30465).into()).expect(&host, &Sees::Refused)?;
        watch.wait_until(|output| {
            (output.attempts().len() == usize::from(count)).then_some(()).context("an attempt is missing")
        })?;
        sizes.push(host.file("watch.kpt").metadata()?.len());
    }
    watch.stop(Signal::TERM, |_| Ok(()))?.require_same_replay(&host)?;
    let recording = fs::read_to_string(host.file("watch.kpt"))?;
    let copies = recording.matches(r#":10200}"#).count() + recording.matches(r#":10200,"#).count();
    ensure!((1..=2).contains(&copies), "one listener is recorded {copies} times, and the sizes were {sizes:?}");
    Ok(())
}
