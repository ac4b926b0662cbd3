//! Dropped SYNs that pass a long block list first, on their way to many endpoints.

use std::{fs, thread, time::Duration};

use anyhow::Result;
use kptrace_lab::{
    Lab,
    cluster::{Mode, api::Kind, objects::Service},
    load::{RawSyns, paced},
    network::plan::Node,
    wait,
    watch::Watch,
};
use serde_json::json;

use super::tools::cpu_time;

const BLOCKED: u32 = 3000;
const ENDPOINTS: u32 = 100;
const A_SECOND: u32 = 150;
const SECONDS: u32 = 10;
const PORT: u16 = 30500;

pub fn run() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    add_service(&mut lab)?;
    let node = lab.master1();
    let blocked: String =
        (0..BLOCKED).map(|at| format!("-A FORWARD -s 100.64.{}.{} -j DROP\n", at / 250, at % 250)).collect();
    fs::write(node.file("blocked"), format!("*filter\n{blocked}-A FORWARD -p tcp --dport 8443 -j DROP\nCOMMIT\n"))?;
    node.sh("iptables-restore ~/blocked")?;
    println!("| SYNs | With the rule's text, 1 s after the last | Share of a core | Peak memory |\n|---|---|---|---|");
    for _ in 0..3 {
        let watch = Watch::start(node, &["--port", &PORT.to_string()])?;
        let (idle, mut raw) =
            (cpu_time(&watch.process)?, RawSyns::new(lab.client(), (Node::Master1.addresses().v4, PORT))?);
        paced(A_SECOND * SECONDS, A_SECOND, |number| raw.send(number, RawSyns::sequence(number)))?;
        thread::sleep(Duration::from_secs(1));
        let share = (cpu_time(&watch.process)? - idle).as_secs_f64() / f64::from(SECONDS);
        let (peak, output) = (watch.process.memory("VmHWM")?, watch.output()?);
        let is_named = |rule: &serde_json::Value| rule["position"] == BLOCKED + 1 && rule["text"].is_string();
        let named = output.attempts().iter().filter(|attempt| is_named(&attempt["rule"])).count();
        println!("| {} | {named} | {:.1}% | {peak:.0} MiB |", A_SECOND * SECONDS, share * 100.0);
    }
    Ok(())
}

fn add_service(lab: &mut Lab) -> Result<()> {
    let service = Service {
        name: "many".into(),
        app: "many".into(),
        node_port: PORT,
        cluster_ip: 20,
        ipv6: false,
        ..Service::default()
    };
    let mut slice = service.slices(&[]).remove(0);
    slice["endpoints"] = (0..ENDPOINTS).map(|at| json!({"addresses": [format!("10.32.2.{}", 100 + at)]})).collect();
    lab.api().apply(Kind::Service, service.object())?;
    lab.api().apply(Kind::EndpointSlice, slice)?;
    let node = lab.master1();
    wait::until("kube-proxy's rules", || Ok(node.sh("iptables-save -t nat | grep -q 10.32.2.199").ok()))?;
    lab.freeze(Node::Master1)
}
