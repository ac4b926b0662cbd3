//! What happens to a watch in the course of weeks. It goes on, or ends with a clear message.

use std::{
    env,
    fs::File,
    io,
    net::{Ipv4Addr, SocketAddr},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab,
    client::{Dial, Sees},
    cluster::{
        Mode,
        objects::{Pod, Service},
    },
    host::{self, Host, Process},
    network::plan::{NODE_PORT, Node},
    scenario::pattern,
    wait,
    watch::{self, Output, READY, RECORDING, Watch},
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    stream::{METRICS, events, metric},
    support::*,
};

tests![the_cluster_changes_under_one_watch, the_reader_stalls, the_reader_leaves, the_disk_fills];

/// The faults follow each other in one lab, since a lab is dear and a real watch meets them all.
fn the_cluster_changes_under_one_watch() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let mut watch = Watch::start(lab.master1(), &["--write", RECORDING])?;
    let dashboard = Sees::greeting(kptrace_lab::network::plan::DASHBOARD);
    let works = json!({"outcome": "answered", "cause": null, "pod": {"node": "master2"}, "rule": {"table": "nat"}});
    visit(&lab, &mut watch, NODE_PORT, &dashboard, &works)?;

    lab.control_plane().kill_server()?;
    await_status(&mut watch, "api-lost")?;
    thread::sleep(Duration::from_secs(env::var("KPTRACE_OUTAGE_SECONDS").map_or(Ok(0), |text| text.parse())?));
    visit(&lab, &mut watch, NODE_PORT, &dashboard, &works).context("while the API server is gone")?;
    lab.control_plane().restart_server()?;
    await_status(&mut watch, "api-back")?;

    lab.freeze(Node::Master1)?;
    lab.master1().sh("nft flush ruleset")?;
    let unserved = json!({"cause": {"code": "rules-missing"}});
    visit(&lab, &mut watch, NODE_PORT, &Sees::Refused, &unserved).context("after the flush")?;
    lab.restart_proxy(Node::Master1)?;
    visit(&lab, &mut watch, NODE_PORT, &dashboard, &works).context("after kube-proxy's restart")?;

    lab.apply_pod(Pod { name: "late".into(), app: "late".into(), node: Node::Master1, ..Pod::default() })?;
    let service = Service { name: "late".into(), app: "late".into(), node_port: 30500, ..Service::default() };
    lab.apply_service(Service { cluster_ip: 11, ..service })?;
    lab.sync()?;
    let late = json!({"cause": null, "service": {"name": "late"}, "listener": {"process": "late"}});
    visit(&lab, &mut watch, 30500, &Sees::greeting("late"), &late).context("with a new pod")?;
    lab.master1().sh("ip link delete veth2; ip neighbour flush dev cni0")?;
    let gone = json!({"cause": {"code": "neighbour-unreachable"}, "pod": {"name": "late"}});
    visit(&lab, &mut watch, 30500, &Sees::Unreachable, &gone).context("once its device has gone")?;

    let output = watch.stop(Signal::TERM, |output| require_one_warning(output, "API"))?;
    ensure!(output.attempts().len() == 6, "expected 6 attempts, found {}", output.attempts().len());
    output.require_schema()?;
    output.require_same_replay(lab.master1())
}

fn visit(lab: &Lab, watch: &mut Watch, port: u16, sees: &Sees, expected: &Value) -> Result<()> {
    let source_port = lab.connect(Node::Master1.port(port), sees)?.source_port;
    watch.wait_until(|output| {
        let attempt = output.attempts().into_iter().rfind(|attempt| attempt["client"]["port"] == source_port);
        pattern::require(expected, attempt.context("the attempt is not reported")?)
    })
}

fn the_reader_stalls() -> Result<()> {
    let host = lone_host()?;
    host.sh("mkfifo ~/pipe")?;
    let mut process = watch_in_shell(&host, &format!("--output ecs --metrics {METRICS} > ~/pipe"))?;
    let pipe = File::open(host.file("pipe"))?;
    process.wait_for_stderr(READY)?;
    // Somewhat more than the output's queue holds.
    let sent = 4400;
    knock(&host, sent)?;
    wait::until("the metrics to count every attempt", || {
        ensure!(metric(&host, r#"kptrace_lost_total{kind="events"}"#)? == 0, "the stall held up tracing");
        Ok((metric(&host, "kptrace_attempts_total")? == sent).then_some(()))
    })?;

    let reader = thread::spawn(|| io::read_to_string(pipe));
    process.signal(Signal::TERM)?;
    ensure!(process.wait()?.success(), "{}", process.log());
    let events = events(&reader.join().expect("reading does not panic")?)?;
    let shown = events.iter().filter(|event| event["event"]["dataset"] == "kptrace.attempt").count() as u64;
    let lost: u64 = events.iter().filter_map(|event| event["kptrace"]["status"]["lost"]["records"].as_u64()).sum();
    ensure!(lost > 0 && shown + lost == sent, "{sent} were sent, {shown} shown and {lost} called lost");
    Ok(())
}

fn the_reader_leaves() -> Result<()> {
    let host = lone_host()?;
    host.sh("mkfifo ~/pipe")?;
    let mut process = watch_in_shell(&host, "--trace-rules --output json > ~/pipe")?;
    let pipe = File::open(host.file("pipe"))?;
    process.wait_for_stderr(READY)?;
    drop(pipe);
    knock(&host, 1)?;
    ensure!(process.wait()?.success() && process.stderr_text().contains("reader"), "{}", process.log());
    ensure!(trace_tables(&host)?.is_empty(), "the trace table was left behind");
    Ok(())
}

fn the_disk_fills() -> Result<()> {
    const KNOCKS: u64 = 100;
    let host = lone_host()?;
    host.sh("mkdir ~/one ~/two; mount -t tmpfs -o size=16k small ~/one; mount -t tmpfs -o size=1m small ~/two")?;
    let mut printing = watch_in_shell(&host, "--output json > ~/one/output.json")?;
    printing.wait_for_stderr(READY)?;
    let mut recording = Watch::start(&host, &with_port(&["--no-api", "--write", "/run/lab/two/watch.kpt"]))?;
    let replay = || Output::of(&watch::replay(&host, &["/run/lab/two/watch.kpt", "--output", "json"])?);
    knock(&host, 1)?;
    recording.wait_until(|output| output.only_attempt().map(drop))?;
    wait::until("the attempt to be on the disk", || Ok(replay().ok().filter(|it| !it.attempts().is_empty())))?;
    host.sh("! cat /dev/zero > ~/two/filler")?;
    knock(&host, KNOCKS - 1)?;
    let is_told = |process: &Process| process.stderr_text().contains("No space left on device");
    ensure!(printing.wait()?.code() == Some(1) && is_told(&printing), "{}", printing.log());

    await_status(&mut recording, "recording-lost")?;
    knock(&host, 1)?;
    recording.wait_until(|output| {
        ensure!(output.attempts().len() as u64 == KNOCKS + 1, "tracing has not gone on");
        Ok(())
    })?;
    recording.process.signal(Signal::TERM)?;
    ensure!(recording.process.wait()?.code() == Some(1) && is_told(&recording.process), "{}", recording.process.log());
    let output = recording.output()?;
    output.require_schema()?;
    ensure!(output.records.iter().any(|record| record["observations"].as_u64() > Some(0)), "the loss is not counted");

    let replayed = replay()?;
    ensure!(!replayed.attempts().is_empty(), "nothing before the cut was replayed");
    require_one_warning(&replayed, "cut short")
}

fn watch_in_shell(host: &Host, rest: &str) -> Result<Process> {
    let script = format!("exec {} watch --no-api --port {NODE_PORT} {rest}", watch::binary()?.display());
    host.spawn(host::command("sh")?.args(["-c", &script]))
}

/// The pause keeps even an unoptimised kptrace from losing kernel events.
fn knock(host: &Host, times: u64) -> Result<()> {
    let dial = Dial::to(SocketAddr::from((Ipv4Addr::LOCALHOST, NODE_PORT)));
    host.in_network(|| {
        for _ in 0..times {
            ensure!(dial.connect(wait::PATIENCE, wait::PATIENCE)?.saw == Sees::Refused, "the port is not closed");
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    })
}
