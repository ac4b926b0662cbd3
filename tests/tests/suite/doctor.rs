//! `kptrace doctor`, and the permissions that it speaks of.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab,
    client::Sees,
    cluster::Mode,
    host::{self, Host},
    network::plan::{DASHBOARD, Node},
    scenario::pattern,
    watch::{self, READY, Watch},
};
use serde_json::{Map, Value, json};

use crate::{stream::events, support::*};

tests![on_a_node_as_it_goes_wrong, without_root, inside_a_pod, with_the_least_capabilities_and_no_tools];

const MANUAL: &str = include_str!("../../../docs/install.md");

/// The exit status, and the findings by their check's name.
fn examine(host: &Host, command: &mut Command) -> Result<(Option<i32>, Value)> {
    let mut process = host.spawn(command.args(["doctor", "--output", "json"]))?;
    let status = process.wait()?;
    let named = |finding: Value| Ok((finding["check"].as_str().context("no check")?.into(), finding));
    let findings: Map<_, _> = events(&process.stdout_text())?.into_iter().map(named).collect::<Result<_>>()?;
    for (check, finding) in &findings {
        let needs_fix = finding["state"] == "limited" || finding["state"] == "failed";
        ensure!(needs_fix == finding["fix"].is_string(), "a fix is lacking or idle in {finding}");
        ensure!(MANUAL.contains(&format!("`{check}`")), "the manual does not name {check}");
    }
    Ok((status.code(), findings.into()))
}

fn require_finding(findings: &Value, check: &str, state: &str, word: &str) -> Result<()> {
    let finding = &findings[check];
    ensure!(finding["state"] == state && finding.to_string().contains(word), "not {state} with `{word}`: {findings:#}");
    Ok(())
}

fn on_a_node_as_it_goes_wrong() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let node = lab.master1().clone();
    let look = || examine(&node, &mut watch::kptrace()?);
    let (status, findings) = look()?;
    ensure!(status == Some(0), "{status:?}: {findings:#}");
    for check in ["btf", "namespace", "tracepoints", "hooks", "rule-trace", "rule-text"] {
        require_finding(&findings, check, "ok", "")?;
    }
    require_finding(&findings, "proxy", "ok", "iptables-nft")?;
    require_finding(&findings, "api", "ok", "as master1")?;

    lab.freeze(Node::Master1)?;
    node.sh("iptables-legacy -P FORWARD DROP")?;
    lab.control_plane().kill_server()?;
    let (status, findings) = look()?;
    ensure!(status == Some(0), "limits are no failure: {findings:#}");
    require_finding(&findings, "backends", "limited", "iptables-legacy")?;
    require_finding(&findings, "proxy", "limited", "stopped")?;
    require_finding(&findings, "api", "limited", "--services")?;
    lab.control_plane().restart_server()?;

    node.sh("nft flush ruleset; ip link add cilium_host type veth peer cilium_net")?;
    require_finding(&look()?.1, "proxy", "limited", "outside kptrace's view")?;
    let explained = node.sh(&format!("! {} explain --port 30465 2>&1", watch::binary()?.display()))?;
    ensure!(explained.contains("outside kptrace's view"), "explain said: {explained}");
    Ok(())
}

fn without_root() -> Result<()> {
    let host = Host::new("master1")?;
    fs::copy(watch::binary()?, host.file("bin/kptrace"))?;
    let mut command = host::command("setpriv")?;
    let (status, findings) =
        examine(&host, command.args(["--reuid=65534", "--regid=65534", "--clear-groups", "kptrace"]))?;
    ensure!(status == Some(1), "{status:?}: {findings:#}");
    require_finding(&findings, "capabilities", "failed", "sudo")?;
    require_finding(&findings, "tracepoints", "unknown", "not tried")?;
    require_finding(&findings, "btf", "ok", "")
}

fn inside_a_pod() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let pod = lab.network.host(DASHBOARD)?;
    let (status, findings) = examine(pod, &mut watch::kptrace()?)?;
    ensure!(status == Some(1), "{status:?}: {findings:#}");
    require_finding(&findings, "namespace", "failed", "hostNetwork")?;
    let watch = Watch::start(pod, &with_port(&["--no-api"]))?;
    watch.conclude(|output| require_one_warning(output, "container's own network namespace")).map(drop)
}

/// The manual's three capabilities, on a node with no `iptables` and no `nft` anywhere.
fn with_the_least_capabilities_and_no_tools() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    silence_master1(&mut lab)?;
    let node = lab.master1();
    node.sh("rm -f ~/bin/ip*tables*; mount -t tmpfs none /usr/sbin")?;
    let needed =
        MANUAL.lines().find(|line| line.ends_with("| Tracing |")).context("the manual lists no capabilities")?;
    let names: Vec<_> = needed.split('`').filter_map(|word| word.strip_prefix("CAP_")).collect();
    let confined = || -> Result<Command> {
        let mut command = host::command("setpriv")?;
        command.arg(format!("--bounding-set=-all,+{}", names.join(",+").to_lowercase())).arg(watch::binary()?);
        Ok(command)
    };
    let (_, findings) = examine(node, &mut confined()?)?;
    require_finding(&findings, "capabilities", "limited", "CAP_SYS_PTRACE")?;
    require_finding(&findings, "rule-text", "ok", "from the kernel, without iptables-nft")?;

    let mut process = node.spawn(confined()?.args(["watch", "--output", "json"]).args(PORT))?;
    process.wait_for_stderr(READY)?;
    lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;
    let output = Watch { process }.conclude(|output| pattern::require(&dropped_by_policy(), output.only_attempt()?))?;
    pattern::require(
        &json!({"service": {"name": "kubernetes-dashboard"}, "pod": {"node": "master2"}}),
        output.only_attempt()?,
    )
}
