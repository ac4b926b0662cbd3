//! The Helm chart on real kubelets.

use anyhow::{Result, ensure};
use kptrace_lab::{
    cache,
    client::{Dial, Sees},
    cluster::kubelets::{KubeletLab, WORKSPACE},
    network::plan::{DASHBOARD, Node},
    wait,
    watch::{self, READY},
};

use crate::operator::require_words;

const LOGS: &str = "-n kptrace logs --selector app.kubernetes.io/name=kptrace --tail 100";

fn upgrade(lab: &mut KubeletLab, values: &str) -> Result<()> {
    let helm = cache::helm()?.join("bin/helm");
    let release = format!("kptrace {WORKSPACE}/deploy/chart --namespace kptrace --create-namespace");
    lab.client().sh(&format!("{} upgrade --install {release} --reset-values {values}", helm.display()))?;
    lab.kubectl("-n kptrace rollout status daemonset kptrace --timeout 60s").map(drop)
}

pub fn install(lab: &mut KubeletLab) -> Result<()> {
    upgrade(lab, "")?;
    let logs = lab.kubectl(LOGS)?;
    ensure!(!logs.contains(READY), "an agent traces unasked: {logs}");
    Ok(())
}

/// It leaves the agents so, and they serve the steps that follow as idle ones would.
pub fn the_agents_stream_count_and_record(lab: &mut KubeletLab) -> Result<()> {
    upgrade(
        lab,
        "--set stream.enabled=true,metrics.enabled=true,recorder.enabled=true,recorder.directory=/run/lab/flight",
    )?;
    lab.wait_for("the streams", LOGS, |log| log.matches(READY).count() == Node::ALL.len())?;
    let port = Dial::to(Node::Master1.node_port()).expect(lab.client(), &Sees::greeting(DASHBOARD))?.source_port;
    lab.wait_for("the attempt", LOGS, |log| log.contains(&format!(r#""port":{port}"#)))?;
    require_metrics(lab)?;
    let replay = format!("{} replay /run/lab/flight/flight.kpt.zst --summary || true", watch::binary()?.display());
    let has_it = || Ok(lab.node(Node::Master1).sh(&replay)?.contains("kubernetes-dashboard").then_some(()));
    wait::until("the recording to have the attempt", has_it)
}

/// On master1's own address, as a Prometheus elsewhere would ask.
pub fn require_metrics(lab: &KubeletLab) -> Result<()> {
    let request = minreq::get(format!("http://{}/metrics", Node::Master1.port(9469)));
    let page = lab.client().in_network(|| Ok(request.with_timeout(wait::PATIENCE.as_secs()).send()?))?;
    require_words(page.as_str()?, &[r#"kptrace_start_time_seconds{node="master1"}"#])
}
