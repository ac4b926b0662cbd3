//! From a client's `connect` until the record of its drop is read, for a watch's first attempt.

use std::time::{Duration, Instant};

use anyhow::Result;
use kptrace_lab::{
    Lab,
    client::Dial,
    host::Process,
    network::plan::{NODE_PORT, Node},
    wait, watch,
};

use super::tools::time_in_each_mode;

/// Long enough to send one SYN.
const BRIEFLY: Duration = Duration::from_millis(10);

pub fn run() -> Result<()> {
    time_in_each_mode(silence_master1, |lab| {
        let process = watch::spawn(lab.master1(), "json", &["--port", &NODE_PORT.to_string()])?;
        let sent = send_syn(lab)?;
        Ok(wait_for_record(&process, |record| record["cause"]["code"] == "firewall-drop")? - sent)
    })
}

pub fn silence_master1(lab: &mut Lab) -> Result<()> {
    lab.freeze(Node::Master1)?;
    lab.master1().sh("iptables -P FORWARD DROP; iptables -F FORWARD").map(drop)
}

pub fn send_syn(lab: &Lab) -> Result<Instant> {
    Ok(lab.client().in_network(|| Dial::to(Node::Master1.node_port()).connect(BRIEFLY, BRIEFLY))?.started)
}

/// Returns when the record was read.
pub fn wait_for_record(process: &Process, is_it: impl Fn(&serde_json::Value) -> bool) -> Result<Instant> {
    wait::until("the record", || {
        let mut lines = process.stdout().into_iter();
        Ok(lines.find(|line| watch::parse(&line.text).is_ok_and(|record| is_it(&record))).map(|line| line.read_at))
    })
}
