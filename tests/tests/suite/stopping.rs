//! How a watch ends.

use std::time::Duration;

use anyhow::{Result, ensure};
use kptrace_lab::{
    Lab,
    client::{Dial, Sees},
    cluster::Mode,
    network::plan::Node,
    watch::Watch,
};
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

tests![count, duration, failures, count_of_failures, interrupt_reports_open_attempts, terminate_reports_open_attempts];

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

/// The signal follows the SYN at once, well before kptrace would call it unanswered by itself.
fn signal_reports_open_attempts(signal: Signal) -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    lab.node(Node::Master2).sh("iptables -I INPUT -p udp --dport 8472 -j DROP")?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    let briefly = Duration::from_millis(100);
    let connection = lab.client().in_network(|| Dial::to(Node::Master1.node_port()).connect(briefly, briefly))?;
    ensure!(connection.saw == Sees::Timeout, "the client saw {:?}", connection.saw);
    let expected = json!({"outcome": "unanswered", "dnat": {"port": 8443}});
    watch.stop(signal, |output| require_attempts(output, &[connection.source_port], &expected)).map(drop)
}
