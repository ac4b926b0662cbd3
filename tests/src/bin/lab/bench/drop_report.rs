//! From a client's `connect` until the record of its drop is read, for a watch's first attempt.

use std::time::Duration;

use anyhow::Result;
use kptrace_lab::{
    Lab,
    client::Dial,
    network::plan::{NODE_PORT, Node},
    wait,
    watch::{self, Watch},
};
use rustix::process::Signal;

use super::{Benchmark, milliseconds};

pub const BENCHMARK: Benchmark = Benchmark { name: "connect to drop record", unit: "ms", measure };

/// Long enough to send one SYN.
const BRIEFLY: Duration = Duration::from_millis(10);

fn measure(lab: &mut Lab, runs: usize) -> Result<Vec<f64>> {
    lab.freeze(Node::Master1)?;
    lab.master1().sh("iptables -P FORWARD DROP; iptables -F FORWARD")?;
    let sample = |_| {
        let watch = Watch::start(lab.master1(), &["--port", &NODE_PORT.to_string()])?;
        let connection = lab.client().in_network(|| Dial::to(Node::Master1.node_port()).connect(BRIEFLY, BRIEFLY))?;
        let line = wait::until("the drop's record", || {
            let is_drop =
                |text: &str| watch::parse(text).is_ok_and(|record| record["cause"]["code"] == "firewall-drop");
            Ok(watch.process.stdout().into_iter().find(|line| is_drop(&line.text)))
        })?;
        watch.stop(Signal::TERM, |output| output.only_attempt().map(drop))?;
        Ok(milliseconds(line.read_at - connection.started))
    };
    (0..runs).map(sample).collect()
}
