//! Where the rules alone decide a scenario, `explain` and `check` must give the watch's cause and fix.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Scenario;
use crate::{
    host::{Host, Process},
    watch,
};

/// The causes that follow from a node's rules, routes, sysctls and sockets.
const PREDICTED: [&str; 16] = [
    "address-not-served",
    "firewall-drop",
    "firewall-reject",
    "foreign-dnat",
    "forwarding-disabled",
    "network-policy",
    "no-endpoints",
    "no-listener",
    "no-local-endpoints",
    "no-route",
    "port-taken",
    "protocol-mismatch",
    "rules-missing",
    "source-range",
    "stale-rule",
    "untracked",
];

pub fn require(scenario: &Scenario, node: &Host, attempt: &Value) -> Result<()> {
    if !is_decided_by_rules(scenario, attempt) {
        return Ok(());
    }
    let (to, from) = (scenario.connect.to, attempt["client"]["ip"].as_str().context("the attempt has no client")?);
    let (ip, port) = (to.ip().to_string(), to.port().to_string());
    let mut sources = source_flags(&scenario.watch.args);
    sources.extend(scenario.connect.udp.map(|_| "--protocol=udp"));
    let explain = run(node, &[&["explain", "--port", &port, "--to", &ip, "--from", from], &sources[..]].concat())?;
    if let Some(doubt) = &scenario.explain_doubts {
        ensure!(explain.log().contains(doubt), "explain does not doubt `{doubt}`\n{}", explain.log());
        return Ok(());
    }
    let paths = records(&explain)?;
    let path =
        paths.iter().find(|path| path["dnat"] == attempt["dnat"]).or(paths.first()).context("explain gave no path")?;
    ensure!(path["doubt"].is_null(), "explain is in doubt: {path}");
    // On a kernel without netfilter programs, the watch may see too little to give a command.
    let has_hooks = attempt["path"].as_array().into_iter().flatten().any(|step| step["place"] == "PREROUTING");
    if scenario.kernel.is_some() && !has_hooks && attempt["cause"]["fix"]["command"].is_null() {
        ensure!(path["cause"]["code"] == attempt["cause"]["code"], "explain gives another cause: {path}");
        return Ok(());
    }
    require_same("explain", &path["cause"], &attempt["cause"])?;

    // A virtual machine is too slow for more, and `check` knows only NodePorts.
    if scenario.kernel.is_some()
        || attempt["service"].is_null()
        || attempt["cause"]["code"] == "protocol-mismatch"
        || to.port() < 30000
    {
        return Ok(());
    }
    let lines = records(&run(node, &[&["check", "--port", &port, "--timeout", "100ms"], &sources[..]].concat())?)?;
    let result = lines.iter().find(|line| line["type"] == "check").with_context(|| format!("check gave {lines:?}"))?;
    let mut paths = result["paths"].as_array().into_iter().flatten();
    // It tries only an address that is served, as any client, and takes a Local policy for as designed.
    match paths.find(|path| path["destination"]["ip"] == ip).map(|path| &path["outside"]) {
        Some(outside) if outside["status"] != "unknown" => require_same("check", &outside["cause"], &attempt["cause"]),
        None if result["cause"].is_object() => require_same("check", &result["cause"], &attempt["cause"]),
        _ => Ok(()),
    }
}

/// A command at the end of the advice only looks, and must run as it stands.
pub fn require_advice_runs(node: &Host, attempt: &Value) -> Result<()> {
    let command = attempt["cause"]["fix"]["summary"].as_str().and_then(|advice| Some(advice.rsplit_once(": ")?.1));
    let is_for_here = |it: &&str| {
        ["kubectl ", "ip ", "bridge ", "bpftool "].iter().any(|tool| it.starts_with(tool)) && !it.contains('|')
    };
    command
        .filter(is_for_here)
        .map_or(Ok(()), |command| node.sh(&format!("export KUBE_EDITOR=true; {command}")).map(drop))
}

/// A prediction follows the bare SYN of an outside client through one node.
fn is_decided_by_rules(scenario: &Scenario, attempt: &Value) -> bool {
    let (cause, steps) = (&attempt["cause"], attempt["path"].as_array().map_or(&[][..], Vec::as_slice));
    let is_from_outside =
        scenario.connect.from == "client" && steps.first().is_some_and(|step| step["tunnel"].is_null());
    let is_dropped_elsewhere =
        |step: &Value| step["verdict"] == "dropped" && (step["scope"] != "node" || step["tunnel"].is_object());
    // No rule shows what a tc program does.
    let has_rule = cause["code"] != "network-policy" || attempt["rule"].is_object();
    let is_predicted = has_rule
        && PREDICTED.iter().any(|code| cause["code"] == *code)
        && cause["direction"] == "request"
        && attempt["rule"]["text"].as_str().is_none_or(|text| !text.contains("NFQUEUE"))
        && !cause["summary"].as_str().is_some_and(|it| it.contains("tunnel packet"));
    // A prediction may name any rule that would drop the SYN. The watch must name the one that did.
    let has_candidates = cause["fix"].to_string().contains("--trace-rules");
    is_from_outside && (cause.is_null() || is_predicted && !has_candidates && !steps.iter().any(is_dropped_elsewhere))
}

/// Those of a watch's arguments that say where Services come from.
fn source_flags(arguments: &[String]) -> Vec<&str> {
    let takes_value = |flag: &str| ["--services", "--kubeconfig", "--context"].contains(&flag);
    let before = [""].into_iter().chain(arguments.iter().map(String::as_str));
    let wanted = arguments
        .iter()
        .zip(before)
        .filter(|(word, before)| *word == "--no-api" || takes_value(word) || takes_value(before));
    wanted.map(|(word, _)| word.as_str()).collect()
}

fn run(node: &Host, arguments: &[&str]) -> Result<Process> {
    let mut process = node.spawn(watch::kptrace()?.args(arguments).args(["--output", "json"]))?;
    process.wait().map(|_| process)
}

fn records(process: &Process) -> Result<Vec<Value>> {
    ensure!(!process.stdout_text().is_empty(), "it said nothing\n{}", process.log());
    process.stdout_text().lines().map(|line| serde_json::from_str(line).context(line.to_owned())).collect()
}

fn require_same(command: &str, predicted: &Value, traced: &Value) -> Result<()> {
    // `check` asks about any client, so its advice cannot name one.
    let fields: &[&str] = if command == "check" { &["/code", "/fix/command", "/fix/undo"] } else { &["/code", "/fix"] };
    let is_same = fields.iter().all(|field| predicted.pointer(field) == traced.pointer(field));
    ensure!(is_same, "{command} disagrees with the watch\n--- {command}\n{predicted}\n--- watch\n{traced}");
    Ok(())
}
