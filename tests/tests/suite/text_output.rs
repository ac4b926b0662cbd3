//! The text output: one line for an attempt that worked, and the whole story for one that failed.

use anyhow::{Result, ensure};
use kptrace_lab::{Lab, client::Sees, cluster::Mode, network::plan::Node, watch};

use crate::support::*;

tests![success_is_one_line, failure_tells_the_whole_story, repeated_failure_is_told_once];

fn success_is_one_line() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let mut text = watch::spawn(lab.master1(), "text", &PORT)?;
    let port = lab.visit_dashboard()?.source_port;
    let report = watch::conclude_text(&mut text, "ANSWERED")?;
    ensure!(report.trim().lines().count() == 1, "expected one line:\n{report}");
    require_words(&report, &[&format!("192.168.50.100:{port}"), "192.168.50.11:30465", "kubernetes-dashboard"])
}

fn failure_tells_the_whole_story() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    silence_master1(&mut lab)?;
    let mut text = watch::spawn(lab.master1(), "text", &PORT)?;
    lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;
    let report = watch::conclude_text(&mut text, "DROPPED")?;
    require_words(&report, &["kube-system/kubernetes-dashboard", "10.32.2.2:8443", "filter/FORWARD", "Why", "Fix"])
}

fn repeated_failure_is_told_once() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let mut text = watch::spawn(lab.master1(), "text", &["--port", "30999"])?;
    for _ in 0..5 {
        lab.connect(Node::Master1.port(30999), &Sees::Refused)?;
    }
    let report = watch::conclude_text(&mut text, "REFUSED")?;
    let stories = report.lines().filter(|line| line.trim_start().starts_with("Why")).count();
    ensure!(stories == 1, "the story is told {stories} times:\n{report}");
    Ok(())
}

fn require_words(report: &str, words: &[&str]) -> Result<()> {
    let missing: Vec<_> = words.iter().filter(|word| !report.contains(**word)).collect();
    ensure!(missing.is_empty(), "the report lacks {missing:?}:\n{report}");
    Ok(())
}
