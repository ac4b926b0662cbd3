//! The stream for a SIEM, as the systemd unit runs it.

use std::{
    fs,
    net::{Ipv4Addr, TcpStream},
};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab, Options, cache,
    client::{Dial, Sees},
    cluster::{Mode, objects::Service},
    host::{self, Host},
    network::plan::Node,
    scenario::pattern,
    wait,
    watch::{self, READY, RECORDING, Watch},
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

tests![with_the_units_command_and_capabilities, promtool_takes_the_metrics_beside_idle_connections];

pub const UNIT: &str = include_str!("../../../deploy/kptrace.service");
pub const METRICS: &str = "127.0.0.1:9469";

/// The sum of the samples that start with `series`.
pub fn metric(host: &Host, series: &str) -> Result<u64> {
    let page = scrape(host)?;
    let samples = page.lines().filter(|line| line.starts_with(series));
    samples.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<u64>()?)).sum()
}

fn scrape(host: &Host) -> Result<String> {
    let request = minreq::get(format!("http://{METRICS}/metrics")).with_timeout(wait::PATIENCE.as_secs());
    let response = host.in_network(|| Ok(request.send()?))?;
    ensure!(response.status_code == 200, "the scrape gave status {}", response.status_code);
    Ok(response.as_str()?.into())
}

pub fn events(lines: &str) -> Result<Vec<Value>> {
    lines.lines().map(|line| serde_json::from_str(line).with_context(|| format!("not JSON: {line}"))).collect()
}

fn setting(name: &str) -> Result<&'static str> {
    UNIT.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).context("the unit lacks a setting")
}

/// Explaining a closed port in a pod takes the most capabilities, since it looks inside the pod.
fn with_the_units_command_and_capabilities() -> Result<()> {
    let mut lab = Lab::with(&Options::new(Mode::IptablesNft, &[Node::Master2]))?;
    let broken = Service { name: "broken".into(), target_port: 9090, node_port: 30500, ..Service::default() };
    lab.apply_service(Service { cluster_ip: 11, ..broken })?;
    lab.sync()?;
    let node = lab.node(Node::Master2);
    let capabilities = setting("CapabilityBoundingSet")?.to_lowercase().replace("cap_", "+").replace(' ', ",");
    let options = format!("--no-hooks --output ecs --failures --metrics {METRICS} --write {RECORDING}");
    let command = setting("ExecStart")?.replace("$KPTRACE_OPTIONS", &options);
    let mut setpriv = host::command("setpriv")?;
    setpriv.args(["--no-new-privs", &format!("--bounding-set=-all,{capabilities}")]);
    let mut process = node.spawn(setpriv.arg(watch::binary()?).args(command.split(' ').skip(1)))?;
    process.wait_for_stderr(READY)?;
    ensure!(trace_tables(node)?.is_empty(), "the unit adds a table");

    let good = lab.connect(Node::Master2.node_port(), &Sees::greeting(kptrace_lab::network::plan::DASHBOARD))?;
    let bad = lab.connect(Node::Master2.port(30500), &Sees::Refused)?;
    wait::until("both attempts to close", || Ok((metric(node, "kptrace_attempts_total")? == 2).then_some(())))?;
    for series in [
        r#"attempts_total{namespace="kube-system",service="kubernetes-dashboard",outcome="answered",cause=""}"#,
        r#"attempts_total{namespace="kube-system",service="broken",outcome="refused",cause="target-port-closed"}"#,
        "handshake_seconds_count",
    ] {
        ensure!(metric(node, &format!("kptrace_{series}"))? == 1, "{series} is not 1");
    }
    let second = node.sh(&format!("! {} watch --metrics {METRICS} 2>&1", watch::binary()?.display()))?;
    ensure!(second.contains("cannot serve metrics") && second.contains("in use"), "a second watch said: {second}");
    process.signal(Signal::TERM)?;
    ensure!(process.wait()?.success() && !process.stderr_text().contains("warning"), "{}", process.log());

    let [ecs] = &events(&process.stdout_text())?[..] else { anyhow::bail!("not one event:\n{}", process.log()) };
    let pod = Ipv4Addr::new(10, 32, 2, 2);
    let expected = json!({
        "event": {"outcome": "failure", "code": "target-port-closed"},
        "source": {"port": bad.source_port},
        "destination": {"port": 30500, "nat": {"ip": pod, "port": 9090}},
    });
    pattern::require(&expected, ecs)?;
    ensure!(ecs["kptrace"]["cause"].to_string().contains("8443"), "the pod's sockets were not read: {ecs}");

    let ocsf = events(&watch::replay(node, &[RECORDING, "--output", "ocsf"])?.stdout_text())?;
    ensure!(ocsf.len() == 2, "not two events: {ocsf:?}");
    let expected = json!({
        "type_uid": 400101,
        "src_endpoint": {"port": good.source_port},
        "dst_endpoint": {"port": 30465, "proxy_endpoint": {"ip": pod, "port": 8443}},
        "unmapped": {"listener": {"process": "dashboard"}},
    });
    pattern::require(&expected, &ocsf[0])?;
    pattern::require(&json!({"connection_info": {"community_uid": ecs["network"]["community_id"]}}), &ocsf[1])
}

fn promtool_takes_the_metrics_beside_idle_connections() -> Result<()> {
    let host = lone_host()?;
    let _watch = Watch::start(&host, &with_port(&["--no-api", "--metrics", METRICS]))?;
    Dial::to((Ipv4Addr::LOCALHOST, 30465).into()).expect(&host, &Sees::Refused)?;
    wait::until("the attempt to close", || Ok((metric(&host, "kptrace_attempts_total")? == 1).then_some(())))?;
    let _idle: Vec<_> = host.in_network(|| (0..100).map(|_| Ok(TcpStream::connect(METRICS)?)).collect())?;
    fs::write(host.file("metrics"), scrape(&host)?)?;
    host.sh(&format!("{}/usr/bin/promtool check metrics < ~/metrics", cache::prometheus()?.display())).map(drop)
}
