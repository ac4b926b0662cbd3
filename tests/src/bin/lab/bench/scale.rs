//! A large cluster: Services of five endpoints each, in the real API server and real kube-proxy's rules.

use std::{fs, ops::Range, time::Instant};

use anyhow::Result;
use kptrace_lab::{Lab, cluster::Mode, host, network::plan::NODE_PORT, wait, watch};
use serde_json::{Value, json};

use super::{
    drop_report::{send_syn, wait_for_record},
    tools::{Spread, memory},
};

const SIZES: [u32; 2] = [1000, 10_000];
const RUNS: usize = 5;

pub fn run() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    println!(
        "| Services | Rules | Start to tracing, ms | Start to a full diagnosis, ms | Peak memory, MiB |\n|---|---|---|---|---|"
    );
    let mut made = 0;
    for size in SIZES {
        create(&lab, made..size)?;
        made = size;
        wait::within(wait::PATIENCE * 40, "kube-proxy's sync", || Ok(lab.sync().ok()))?;
        let rules = lab.master1().sh("iptables-save | grep -c '^-A'")?;
        lab.master1().sh("iptables -I FORWARD -p tcp --dport 8443 -j DROP")?;
        let [mut tracing, mut diagnosis, mut peak] = [const { Vec::new() }; 3];
        for _ in 0..RUNS {
            let started = Instant::now();
            let mut process = watch::spawn(lab.master1(), "json", &["--port", &NODE_PORT.to_string()])?;
            tracing.push((process.wait_for_stderr(watch::READY)?.read_at - started).as_secs_f64() * 1e3);
            send_syn(&lab)?;
            let is_full = |record: &Value| {
                record["pod"].is_object() && record["rule"]["text"].is_string() && record["cause"].is_object()
            };
            diagnosis.push((wait_for_record(&process, is_full)? - started).as_secs_f64() * 1e3);
            peak.push(memory(&process, "VmHWM")?);
        }
        println!(
            "| {size} | {} | {} | {} | {} |",
            rules.trim(),
            Spread::of(tracing),
            Spread::of(diagnosis),
            Spread::of(peak)
        );
        lab.master1().sh("iptables -D FORWARD -p tcp --dport 8443 -j DROP")?;
    }
    Ok(())
}

/// kube-proxy is held still meanwhile, or it would sync after each object.
fn create(lab: &Lab, numbers: Range<u32>) -> Result<()> {
    let node = lab.master1();
    let proxy = node.sh("pidof -s kube-proxy")?;
    node.sh(&format!("kill -STOP {proxy}"))?;
    let all: Vec<u32> = numbers.collect();
    let mut writers = Vec::new();
    for (part, numbers) in all.chunks(all.len().div_ceil(4)).enumerate() {
        let items: Vec<Value> = numbers.iter().copied().flat_map(objects).collect();
        fs::write(
            node.file(&format!("part{part}.json")),
            json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
        )?;
        let script = format!("kubectl create --validate=false -f ~/part{part}.json > /dev/null && echo created");
        writers.push(node.spawn(host::command("sh")?.args(["-c", &script]))?);
    }
    for writer in &mut writers {
        wait::within(wait::PATIENCE * 40, "kubectl", || Ok(writer.ensure_running().is_err().then_some(())))?;
        anyhow::ensure!(writer.stdout_text().contains("created"), "kubectl failed\n{}", writer.log());
    }
    node.sh(&format!("kill -CONT {proxy}")).map(drop)
}

fn objects(number: u32) -> [Value; 2] {
    let (name, [_, _, high, low]) = (format!("scale-{number}"), (number + 256).to_be_bytes());
    let endpoint = |replica: u32| {
        let pod = json!({"kind": "Pod", "namespace": "default", "name": format!("{name}-{replica}")});
        json!({"addresses": [format!("10.{}.{high}.{low}", 40 + replica)], "nodeName": "master3", "targetRef": pod})
    };
    [
        json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": name, "namespace": "default", "labels": {"kptrace-lab": "true"}},
            "spec": {"clusterIP": format!("10.96.{high}.{low}"), "selector": {"app": name}, "ports": [{"port": 80}]},
        }),
        json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {"name": name, "namespace": "default", "labels": {"kptrace-lab": "true", "kubernetes.io/service-name": name}},
            "ports": [{"name": "", "port": 80}],
            "endpoints": (0..5).map(endpoint).collect::<Vec<_>>(),
        }),
    ]
}
