//! Where watching could hurt a node, kptrace uses less evidence and says so.

use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use kptrace_lab::{Lab, cluster::Mode, network::plan::Node, wait, watch::Watch};
use nfq::{Queue, Verdict};
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

tests![
    queued_packets_survive_the_exit,
    force_hooks_overrides_the_queue_guard,
    legacy_tables_with_a_logger_get_no_trace,
    legacy_tables_without_a_logger_are_traced,
    force_rule_trace_overrides_the_legacy_guard,
];

const QUEUED_PORT: u16 = 7777;

fn listen_on_queue(lab: &Lab) -> Result<Queue> {
    lab.master1().sh(&format!("iptables -I INPUT -p udp --dport {QUEUED_PORT} -j NFQUEUE --queue-num 7"))?;
    lab.master1().in_network(|| {
        let mut queue = Queue::open()?;
        queue.bind(7)?;
        queue.set_nonblocking(true);
        Ok(queue)
    })
}

fn queued_packets_survive_the_exit() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let mut queue = listen_on_queue(&lab)?;
    let address = Node::Master1.port(QUEUED_PORT);
    let receiver = lab.master1().in_network(|| Ok(UdpSocket::bind(address)?))?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    lab.client().in_network(|| Ok(UdpSocket::bind("0.0.0.0:0")?.send_to(b"held", address)?))?;
    let mut held = wait::until("the packet to be queued", || Ok(queue.recv().ok()))?;

    let visit = lab.visit_dashboard()?;
    watch.conclude(|output| {
        require_setup(output, &json!({"hooks": false, "rule_trace": false}))?;
        require_one_warning(output, "--force-hooks")?;
        let expected = json!({"outcome": "answered", "cause": null, "dnat": {"port": 8443}});
        require_attempts(output, &[visit.source_port], &expected)
    })?;

    held.set_verdict(Verdict::Accept);
    queue.verdict(held)?;
    receiver.set_read_timeout(Some(wait::PATIENCE))?;
    let mut payload = [0; 4];
    receiver.recv(&mut payload).context("the queued packet was lost")?;
    ensure!(&payload == b"held");
    Ok(())
}

fn force_hooks_overrides_the_queue_guard() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let _queue = listen_on_queue(&lab)?;
    let watch = Watch::start(lab.master1(), &with_port(&["--force-hooks"]))?;
    watch.stop(Signal::TERM, |output| require_setup(output, &json!({"hooks": true}))).map(drop)
}

/// A lab in legacy mode, with this logger bound for both families in master1's namespace.
fn legacy_lab(logger: &str) -> Result<Lab> {
    let lab = Lab::start(Mode::IptablesLegacy)?;
    for (family, name) in [(2, "ipv4"), (10, "ipv6")] {
        lab.master1().set_net_sysctl(&format!("netfilter/nf_log/{family}"), &logger.replace("FAMILY", name))?;
    }
    Ok(lab)
}

fn legacy_tables_with_a_logger_get_no_trace() -> Result<()> {
    let lab = legacy_lab("nf_log_FAMILY")?;
    let watch = Watch::start(lab.master1(), &PORT)?;
    ensure!(trace_tables(lab.master1())?.is_empty(), "there is a trace table");
    let visit = lab.visit_dashboard()?;
    let output = watch.conclude(|output| {
        require_setup(output, &json!({"hooks": true, "rule_trace": false}))?;
        require_one_warning(output, "--force-rule-trace")?;
        require_attempts(output, &[visit.source_port], &answered())
    });
    output.map(drop)
}

fn legacy_tables_without_a_logger_are_traced() -> Result<()> {
    require_rule_trace(&legacy_lab("NONE")?, &PORT)
}

/// No SYN is sent, so nothing reaches the kernel's log.
fn force_rule_trace_overrides_the_legacy_guard() -> Result<()> {
    require_rule_trace(&legacy_lab("nf_log_FAMILY")?, &with_port(&["--force-rule-trace"]))
}

fn require_rule_trace(lab: &Lab, args: &[&str]) -> Result<()> {
    let watch = Watch::start(lab.master1(), args)?;
    ensure!(trace_tables(lab.master1())?.len() == 1, "there is no trace table");
    watch.stop(Signal::TERM, |output| require_setup(output, &json!({"rule_trace": true}))).map(drop)
}
