//! A large cluster: Services of five endpoints each, in the real API server and in the node's rules.
//!
//! In nftables mode kube-proxy writes the rules. For iptables they are written here, in its shape: its own `iptables-restore --noflush` of that many
//! chains takes longer than all the other benchmarks together.

use std::{
    fs,
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use kptrace_lab::{
    Lab,
    cluster::Mode,
    host::{self, Process},
    network::plan::{NODE_PORT, Node},
    wait, watch,
};
use serde_json::{Value, json};

use super::{
    drop_report::{send_syn, wait_for_record},
    tools::Spread,
};

const SIZES: [u32; 2] = [1000, 10_000];
const RUNS: usize = 5;

pub fn run() -> Result<()> {
    println!("| Mode | Services | Start to tracing, ms | Start to a full diagnosis, ms | Peak memory, MiB |");
    println!("|---|---|---|---|---|");
    // A lab that ended would hand on its API server, which takes long to empty.
    let mut labs = Vec::new();
    for mode in [Mode::Nftables, Mode::IptablesNft] {
        let mut lab = Lab::start(mode)?;
        let mut made = 0;
        for size in SIZES {
            lab.freeze(Node::Master1)?;
            create(&lab, made..size)?;
            match mode {
                Mode::Nftables => await_kube_proxy(&mut lab, size)?,
                _ => write_rules(&lab, made..size)?,
            }
            made = size;
            println!("| {mode} | {size} | {} |", measure(&lab)?.map(|it| it.to_string()).join(" | "));
        }
        labs.push(lab);
    }
    Ok(())
}

fn await_kube_proxy(lab: &mut Lab, size: u32) -> Result<()> {
    lab.thaw(Node::Master1)?;
    let script = format!(
        "until [ $(nft list map ip kube-proxy service-ips | grep -c /scale-) -ge {size} ]; do sleep 5; done; echo done"
    );
    finish(&mut lab.master1().spawn(host::command("sh")?.args(["-c", &script]))?)?;
    lab.freeze(Node::Master1)
}

fn write_rules(lab: &Lab, numbers: Range<u32>) -> Result<()> {
    let (node, (chains, rules)): (_, (String, String)) = (lab.master1(), numbers.map(rules).unzip());
    let dump = node.sh("iptables-save -t nat")?.replacen("\n-A ", &format!("\n{chains}{rules}-A "), 1) + "\n";
    fs::write(node.file("nat.save"), dump)?;
    finish(&mut node.spawn(host::command("sh")?.args(["-c", "iptables-restore ~/nat.save && echo done"]))?)
}

fn measure(lab: &Lab) -> Result<[Spread; 3]> {
    lab.master1().sh("iptables -I FORWARD -p tcp --dport 8443 -j DROP")?;
    let [mut tracing, mut diagnosis, mut peak] = [const { Vec::new() }; 3];
    for _ in 0..RUNS {
        let started = Instant::now();
        let mut process = watch::spawn(lab.master1(), "json", &["--port", &NODE_PORT.to_string()])?;
        tracing.push((process.wait_for_stderr(watch::READY)?.read_at - started).as_secs_f64() * 1e3);
        send_syn(lab)?;
        let is_full = |record: &Value| {
            record["pod"].is_object() && record["rule"]["table"] == "filter" && record["cause"].is_object()
        };
        diagnosis.push((wait_for_record(&process, is_full)? - started).as_secs_f64() * 1e3);
        // What is read later counts too.
        thread::sleep(Duration::from_secs(3));
        peak.push(process.memory("VmHWM")?);
    }
    lab.master1().sh("iptables -D FORWARD -p tcp --dport 8443 -j DROP")?;
    Ok([tracing, diagnosis, peak].map(Spread::of))
}

fn create(lab: &Lab, numbers: Range<u32>) -> Result<()> {
    let node = lab.master1();
    let all: Vec<u32> = numbers.collect();
    let mut writers = Vec::new();
    for (part, numbers) in all.chunks(all.len().div_ceil(4)).enumerate() {
        let items: Vec<Value> = numbers.iter().copied().flat_map(objects).collect();
        fs::write(
            node.file(&format!("part{part}.json")),
            json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
        )?;
        let script = format!("kubectl create --validate=false -f ~/part{part}.json > /dev/null && echo done");
        writers.push(node.spawn(host::command("sh")?.args(["-c", &script]))?);
    }
    writers.iter_mut().try_for_each(finish)
}

/// Waits for a script that prints `done` if it succeeds, for longer than a test would.
fn finish(script: &mut Process) -> Result<()> {
    wait::within(wait::PATIENCE * 40, "the script", || Ok(script.ensure_running().is_err().then_some(())))?;
    anyhow::ensure!(script.stdout_text().contains("done"), "a script failed\n{}", script.log());
    Ok(())
}

/// The chains and the rules of the Service that [`objects`] makes.
fn rules(number: u32) -> (String, String) {
    let [_, _, high, low] = (number + 256).to_be_bytes();
    let (service, comment) =
        (format!("KUBE-SVC-{number:016}"), format!("-m comment --comment \"default/scale-{number}\""));
    let matching = format!("-d 10.96.{high}.{low}/32 -p tcp {comment} -m tcp --dport 80");
    let mut chains = format!(":{service} - [0:0]\n");
    let mut rules = format!(
        "-A KUBE-SERVICES {matching} -j {service}\n-A {service} ! -s 10.32.0.0/12 {matching} -j KUBE-MARK-MASQ\n"
    );
    for replica in 0..5 {
        let (chain, ip) = (format!("KUBE-SEP-{replica}{number:015}"), format!("10.{}.{high}.{low}", 40 + replica));
        let chance = 1.0 / f64::from(5 - replica);
        chains += &format!(":{chain} - [0:0]\n");
        rules += &format!(
            "-A {service} {comment} -m statistic --mode random --probability {chance:.11} -j {chain}\n\
             -A {chain} -s {ip}/32 {comment} -j KUBE-MARK-MASQ\n\
             -A {chain} -p tcp {comment} -m tcp -j DNAT --to-destination {ip}:80\n"
        );
    }
    (chains, rules)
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
