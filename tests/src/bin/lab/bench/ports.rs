//! `ports` and `check`, from start to exit, on a node with 1,000 NodePorts.

use std::{fs, time::Instant};

use anyhow::{Result, ensure};
use kptrace_lab::{
    Lab,
    cluster::{Mode, objects::Service},
    network::plan::{DASHBOARD, Node, POD_PORT},
    watch,
};
use serde_json::{Value, json};

use super::tools::milliseconds;

/// With the dashboard's own.
const NODE_PORTS: usize = 1000;
const RUNS: usize = 5;

pub fn run() -> Result<()> {
    println!("{NODE_PORTS} NodePorts, each of its own Service, {RUNS} runs each\n");
    println!("| Command | Mode | Median | Range | Traced |\n|---|---|---|---|---|");
    for mode in Mode::ALL {
        let lab = crowded_lab(mode)?;
        for (command, field, good) in [("ports", "kind", "node-port"), ("check", "status", "ok")] {
            let (mut samples, mut least_traced) = (Vec::new(), NODE_PORTS);
            for _ in 0..RUNS {
                let started = Instant::now();
                let mut process = lab.master1().spawn(watch::kptrace()?.args([command, "--output", "json"]))?;
                let (status, ended) = process.wait_timed()?;
                samples.push(milliseconds(ended - started));
                let lines: Vec<Value> =
                    process.stdout_text().lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
                let found = lines.iter().filter(|line| line[field] == good && line["notes"] == json!([])).count();
                ensure!(
                    status.success() && found == NODE_PORTS,
                    "{command} found {found} good NodePorts: {:?}",
                    lines.get(..2)
                );
                least_traced =
                    least_traced.min(lines.iter().filter(|line| line["paths"][0]["is_traced"] == true).count());
            }
            samples.sort_by(f64::total_cmp);
            let (least, median, most) = (samples[0], samples[RUNS / 2], samples[RUNS - 1]);
            let traced = if command == "check" { least_traced.to_string() } else { String::new() };
            println!("| {command} | {mode} | {median:.0} ms | {least:.0} to {most:.0} | {traced} |");
        }
    }
    Ok(())
}

/// The lab's own way to add a Service has room for only 254 ClusterIPs.
fn crowded_lab(mode: Mode) -> Result<Lab> {
    let mut lab = Lab::start(mode)?;
    let endpoint = json!({"addresses": [Node::Master2.pod_subnet(2).v4], "nodeName": Node::Master2.to_string()});
    let objects = (1..NODE_PORTS as u16).flat_map(|number| {
        let name = format!("{DASHBOARD}-{number}");
        let service =
            Service { name, node_port: 31000 + number, target_port: POD_PORT, ipv6: false, ..Service::default() };
        let (mut object, mut slices) = (service.object(), service.slices(&[]));
        let cluster_ip = format!("10.96.{}.{}", 1 + number / 250, 1 + number % 250);
        object["spec"]["clusterIPs"] = json!([cluster_ip]);
        object["spec"]["clusterIP"] = cluster_ip.into();
        slices[0]["endpoints"] = json!([endpoint]);
        slices.into_iter().chain([object])
    });
    // The label lets the lab empty its control plane for the next mode.
    let labelled = objects.map(|mut object| {
        object["metadata"]["labels"]["kptrace-lab"] = "true".into();
        object
    });
    // Small batches keep each `kubectl` within the lab's patience.
    for batch in labelled.collect::<Vec<_>>().chunks(200) {
        fs::write(
            lab.master1().file("batch.json"),
            json!({"apiVersion": "v1", "kind": "List", "items": batch}).to_string(),
        )?;
        lab.master1().sh("kubectl create --validate=false -f ~/batch.json")?;
    }
    lab.sync()?;
    Ok(lab)
}
