//! Rule comments and process names are anyone's text. They must stay text in every output.

use std::fs;

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab,
    client::Sees,
    cluster::Mode,
    host::Process,
    network::plan::Node,
    scenario::pattern,
    server::Server,
    watch::{self, Watch},
};
use serde_json::json;

use crate::support::*;

tests![rule_comment, process_name];

/// Clears the screen, sets the title, rewrites the line, breaks out of quotes and runs commands.
const COMMENT: &str = "plain \x1b[2J\x1b]0;title\x07\r\u{9b}31m \"'; touch ~/ran; $(touch ~/ran) `touch ~/ran` '\\";

/// The kernel keeps 15 bytes of a process's name.
const NAME: &str = "odd\x1b[2J\"'$(id)";

fn rule_comment() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    lab.freeze(Node::Master1)?;
    let node = lab.master1();
    fs::write(node.file("comment"), COMMENT)?;
    node.sh(r#"iptables -I FORWARD -i eth0 -m comment --comment "$(cat ~/comment)" -j DROP"#)?;
    let (watch, text) = (Watch::start(node, &PORT)?, watch::spawn(node, "text", &PORT)?);
    lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;

    let output = watch.conclude(|output| {
        let attempt = output.only_attempt()?;
        pattern::require(&json!({"cause": {"code": "firewall-drop"}, "rule": {"position": 1}}), attempt)?;
        let comment = pattern::text(&attempt["rule"]["comment"]);
        ensure!(comment.contains("plain") && comment.contains("$(touch ~/ran)"), "the comment is not reported");
        Ok(())
    })?;
    require_inert(&output.stderr)?;
    require_inert_report(text, "plain")?;

    let fix = &output.only_attempt()?["cause"]["fix"];
    node.sh(fix["command"].as_str().context("the fix has no command")?)?;
    lab.visit_dashboard()?;
    node.sh(fix["undo"].as_str().context("the fix has no undo")?)?;
    lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;
    ensure!(!node.file("ran").exists(), "pasting the fix ran the comment: {fix}");
    Ok(())
}

fn process_name() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let node = lab.master1();
    let _server = Server::on_port(NAME, 9100).start(node)?;
    let args = ["--port", "9100"];
    let (watch, text) = (Watch::start(node, &args)?, watch::spawn(node, "text", &args)?);
    lab.connect(Node::Master1.port(9100), &Sees::greeting(NAME))?;
    let output = watch.conclude(|output| {
        let name = pattern::text(&output.only_attempt()?["listener"]["process"]);
        ensure!(name.starts_with("odd") && name.contains("\"'$(id)"), "the process is not named");
        Ok(())
    })?;
    require_inert(&output.stderr)?;
    require_inert_report(text, "$(id)")
}

/// Ends a text watch once it has printed `word`, and checks all that it printed.
fn require_inert_report(mut text: Process, word: &str) -> Result<()> {
    watch::conclude_text(&mut text, word)?;
    require_inert(&text.log())
}

fn require_inert(printed: &str) -> Result<()> {
    ensure!(!printed.contains(|c: char| c.is_control() && c != '\n'), "a control character is in {printed:?}");
    Ok(())
}
