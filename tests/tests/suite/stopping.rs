//! How a watch ends.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab,
    client::{Dial, Sees},
    cluster::Mode,
    host,
    network::plan::Node,
    wait,
    watch::{self, READY, RECORDING, Watch},
};
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

tests![
    count,
    duration,
    failures,
    count_of_failures,
    interrupt_reports_open_attempts,
    terminate_reports_open_attempts,
    hangup_reports_open_attempts,
    nohup_outlasts_a_hangup,
    terminate_ends_it_though_nobody_reads
];

fn count() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let mut watch = Watch::start(lab.master1(), &with_port(&["--count", "2"]))?;
    let mut visits = vec![lab.visit_dashboard()?];
    watch.wait_until(|output| require_attempts(output, &ports(&visits), &answered()))?;
    visits.push(lab.visit_dashboard()?);
    watch.finish(|output| require_attempts(output, &ports(&visits), &answered())).map(drop)
}

fn duration() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let watch = Watch::start(lab.master1(), &with_port(&["--duration", "1s"]))?;
    watch.finish(|output| require_attempts(output, &[], &json!({}))).map(drop)
}

fn failures() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let watch = Watch::start(lab.master1(), &with_port(&["--port", "30999", "--failures"]))?;
    lab.visit_dashboard()?;
    let port = lab.connect(Node::Master1.port(30999), &Sees::Refused)?.source_port;
    watch.conclude(|output| require_attempts(output, &[port], &json!({"cause": {"code": "no-listener"}}))).map(drop)
}

/// Waiting for the first failure is the point of the pair, so a success must not count.
fn count_of_failures() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let watch = Watch::start(lab.master1(), &with_port(&["--port", "30999", "--failures", "--count", "1"]))?;
    lab.visit_dashboard()?;
    let port = lab.connect(Node::Master1.port(30999), &Sees::Refused)?.source_port;
    watch.finish(|output| require_attempts(output, &[port], &json!({"cause": {"code": "no-listener"}}))).map(drop)
}

fn interrupt_reports_open_attempts() -> Result<()> {
    signal_reports_open_attempts(Signal::INT)
}

fn terminate_reports_open_attempts() -> Result<()> {
    signal_reports_open_attempts(Signal::TERM)
}

fn hangup_reports_open_attempts() -> Result<()> {
    signal_reports_open_attempts(Signal::HUP)
}

fn nohup_outlasts_a_hangup() -> Result<()> {
    let host = lone_host()?;
    let mut command = host::command("nohup")?;
    let mut process =
        host.spawn(command.arg(watch::binary()?).args(["watch", "--no-api", "--output", "json"]).args(PORT))?;
    process.wait_for_stderr(READY)?;
    process.signal(Signal::HUP)?;
    let mut watch = Watch { process };
    watch.wait_until(|output| output.status("silence").map(drop).context("there is no `silence` record"))?;
    let port = Dial::to(([127, 0, 0, 1], 30465).into()).expect(&host, &Sees::Refused)?.source_port;
    watch.conclude(|output| require_attempts(output, &[port], &json!({}))).map(drop)
}

/// The pipe is full before kptrace starts, so it can write neither its records nor its complaint.
fn terminate_ends_it_though_nobody_reads() -> Result<()> {
    let host = lone_host()?;
    let script = format!(
        "mkfifo ~/pipe; exec 3<>~/pipe; head -c 65536 /dev/zero >&3; exec {} watch --no-api --port 30465 >&3 2>&3",
        watch::binary()?.display()
    );
    let mut process = host.spawn(host::command("sh")?.args(["-c", &script]))?;
    wait::until("kptrace to attach", || Ok(held_ids(process.pid(), "link_id:")?.first().map(drop)))?;
    process.signal(Signal::TERM)?;
    ensure!(process.wait()?.code().is_some(), "it did not exit");
    Ok(())
}

/// The signal follows the SYN at once, well before kptrace would call it unanswered by itself.
fn signal_reports_open_attempts(signal: Signal) -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    lab.node(Node::Master2).sh("iptables -I INPUT -p udp --dport 8472 -j DROP")?;
    let watch = Watch::start(lab.master1(), &with_port(&["--write", RECORDING]))?;
    let briefly = Duration::from_millis(100);
    let connection = lab.client().in_network(|| Dial::to(Node::Master1.node_port()).connect(briefly, briefly))?;
    ensure!(connection.saw == Sees::Timeout, "the client saw {:?}", connection.saw);
    let expected = json!({"outcome": "unanswered", "dnat": {"port": 8443}});
    watch
        .stop(signal, |output| require_attempts(output, &[connection.source_port], &expected))?
        .require_same_replay(lab.master1())
}
