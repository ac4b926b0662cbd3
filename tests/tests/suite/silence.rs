//! That no SYN arrives is a finding too.

use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab, client::Sees, cluster::Mode, network::plan::Node, scenario::pattern, server::Server, watch::Watch,
};
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

tests![
    is_reported_while_watching,
    is_reported_at_exit,
    is_not_reported_after_a_syn,
    udp_only_port,
    only_established_connections
];

const SILENCE: &str = "no SYN";

fn is_reported_while_watching() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    lab.client().sh("iptables-nft -I OUTPUT -p tcp --dport 30465 -j DROP")?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;
    let output = watch.conclude(|output| {
        let said = pattern::text(output.status("silence").context("there is no `silence` record")?);
        for suspect in ["firewall", "address", "ARP", "XDP"] {
            ensure!(said.contains(suspect), "the record does not name what comes before the probes: {suspect}");
        }
        ensure!(output.stderr.contains(SILENCE), "stderr does not say `{SILENCE}`");
        require_attempts(output, &[], &json!({}))
    });
    output.map(drop)
}

fn is_reported_at_exit() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let output = Watch::start(lab.master1(), &PORT)?.stop(Signal::INT, |output| {
        ensure!(output.stderr.contains(SILENCE) && output.status("silence").is_some(), "silence is not reported");
        Ok(())
    });
    output.map(drop)
}

fn is_not_reported_after_a_syn() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    let visit = lab.visit_dashboard()?;
    let output = watch.conclude(|output| {
        let mut since = output.records.iter().skip_while(|record| record["type"] != "attempt");
        ensure!(since.all(|record| record["event"] != "silence"), "silence is reported after an attempt");
        require_attempts(output, &[visit.source_port], &answered())
    });
    output.map(drop)
}

fn udp_only_port() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let _socket = lab.master1().in_network(|| Ok(UdpSocket::bind("0.0.0.0:5353")?))?;
    require_hint(&lab, &["--port", "5353", "--protocol", "tcp"], "UDP")
}

fn only_established_connections() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let _server = Server { stuck: true, ..Server::on_port("database", 5432) }.start(lab.master1())?;
    let _connection = lab.connect(Node::Master1.port(5432), &Sees::Hang)?;
    require_hint(&lab, &["--port", "5432"], "established")
}

fn require_hint(lab: &Lab, args: &[&str], word: &str) -> Result<()> {
    let output = Watch::start(lab.master1(), args)?.conclude(|output| {
        let said = pattern::text(output.status("silence").context("there is no `silence` record")?);
        ensure!(said.contains(word), "the record does not say `{word}`");
        Ok(())
    });
    output.map(drop)
}
