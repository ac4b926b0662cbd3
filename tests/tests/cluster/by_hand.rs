//! `replay a b`, of two nodes that were each traced on their own, and whose clocks disagree.

use std::fs;

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab,
    client::Sees,
    cluster::Mode,
    network::plan::Node,
    scenario::pattern,
    watch::{self, Output, RECORDING, Watch},
};
use serde_json::{Value, json};

const BLOCK: &str = "-p udp --dport 8472 -j DROP";
const OTHER: &str = "/run/lab/other.kpt";

pub fn test() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let (master1, master2, lan) = (lab.master1(), lab.node(Node::Master2), lab.network.host("lan")?);
    let mut watches = [
        Watch::start(master2, &["--service", "kube-system/kubernetes-dashboard", "--write", RECORDING])?,
        Watch::start(master2, &["--port", "30465", "--write", OTHER])?,
        Watch::start(master1, &["--port", "30465", "--write", RECORDING])?,
    ];
    let has = |count| {
        move |output: &Output| {
            ensure!(output.attempts().len() == count, "expected {count} attempts");
            Ok(())
        }
    };
    lab.visit_dashboard()?;
    master2.sh(&format!("iptables -I INPUT {BLOCK}"))?;
    lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;
    watches[0].wait_until(has(2))?;
    lan.set_net_sysctl("bridge/bridge-nf-call-iptables", "1")?;
    lan.sh(&format!("iptables -I FORWARD {BLOCK}"))?;
    lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;
    watches.into_iter().zip([2, 0, 3]).try_for_each(|(watch, count)| watch.conclude(has(count)).map(drop))?;

    let merged = |text: String| {
        fs::write(master1.file("other.kpt"), text)?;
        let output = Output::of(&watch::replay(master1, &[OTHER, RECORDING, "--output", "json"])?)?;
        output.require_schema()?;
        let mut attempts: Vec<_> = output.attempts().into_iter().cloned().collect();
        attempts.sort_by_key(|attempt| attempt["id"].to_string());
        anyhow::Ok(attempts)
    };
    let hops = json!([{"node": "master1"}, {"node": "master2"}]);
    let joined = [
        json!({"outcome": "answered", "cause": null, "hops": hops}),
        json!({"outcome": "dropped", "hops": hops, "cause": {"code": "firewall-drop", "node": "master2"}}),
        json!({"outcome": "unanswered", "cause": {"code": "lost-in-transit", "certainty": "observed"}}),
    ];
    require_each(&joined, &merged(years_late(&fs::read_to_string(master2.file("watch.kpt"))?)?)?)?;

    // A watch of the NodePort does not select the translated SYN, so its silence proves nothing.
    let no_reply = json!({"cause": {"code": "no-reply"}, "hops": null});
    let apart = merged(fs::read_to_string(master2.file("other.kpt"))?)?;
    require_each(&[json!({"outcome": "answered", "hops": null}), no_reply.clone(), no_reply], &apart)?;
    let evidence = pattern::text(&apart[2]["cause"]["evidence"]).to_lowercase();
    ensure!(evidence.contains("master2 was not selecting"), "no reason is given: {evidence}");
    Ok(())
}

fn require_each(expected: &[Value], attempts: &[Value]) -> Result<()> {
    ensure!(attempts.len() == expected.len(), "expected {} attempts: {attempts:?}", expected.len());
    expected.iter().zip(attempts).try_for_each(|(expected, attempt)| pattern::require(expected, attempt))
}

fn years_late(recording: &str) -> Result<String> {
    let (before, after) = recording.split_once(r#""wall":""#).context("the recording has no clock")?;
    // Four years on, a leap day is still a day.
    Ok(format!(r#"{before}"wall":"{}{}"#, after[..4].parse::<u32>()? + 4, &after[4..]))
}
