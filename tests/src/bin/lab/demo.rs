//! The silent master, on saved kube-proxy rules and so without Kubernetes.
//!
//! Nothing here handles Ctrl-C: every host ends with this process.

use std::fs;

use anyhow::Result;
use kptrace_lab::{
    Lab,
    client::{Dial, Sees},
    cluster::Mode,
    network::{
        Network,
        plan::{DASHBOARD, NODE_PORT, Node, POD_PORT},
    },
    server::Server,
    watch,
};

const RULES: &str = include_str!("../../../rules/kube-proxy.save");
const FAULT: &str = "iptables -P FORWARD DROP; iptables -F FORWARD";

pub fn run() -> Result<()> {
    println!("Three masters in network namespaces, with rules that kube-proxy wrote.");
    println!("The dashboard's pod is on master2, and its NodePort is {NODE_PORT}.");
    let mut network = Network::new(Mode::IptablesNft)?;
    let (pod, _) = network.add_pod(DASHBOARD, Node::Master2)?;
    let _server = Server::on_port(DASHBOARD, POD_PORT).start(&pod)?;
    for node in Node::ALL {
        fs::write(network.node(node).file("rules.save"), RULES)?;
        network.node(node).sh("iptables-restore ~/rules.save")?;
        Dial::to(node.node_port()).wait_for(&network.client, &Sees::greeting(DASHBOARD))?;
    }

    println!("\nSomething breaks master1:\n\nmaster1# {FAULT}");
    network.node(Node::Master1).sh(FAULT)?;
    trace(&network, Node::Master3, &Sees::greeting(DASHBOARD), "gets the dashboard")?;
    trace(&network, Node::Master1, &Sees::Timeout, "gets no answer")?;
    println!("\nThe lab ends with this process, and leaves nothing behind.");
    Ok(())
}

fn trace(network: &Network, node: Node, sees: &Sees, in_words: &str) -> Result<()> {
    let args = ["--port", &NODE_PORT.to_string(), "--no-api"];
    println!("\n──── A client connects to {node} and {in_words}.\n\n{node}# kptrace watch {}", args.join(" "));
    let mut kptrace = watch::spawn(network.node(node), "text", &args)?;
    print!("{}", kptrace.stderr_text());
    Dial::to(node.node_port()).expect(&network.client, sees)?;
    print!("{}", watch::conclude_text(&mut kptrace, &node.node_port().to_string())?);
    Ok(())
}

/// What real kube-proxy writes for the demo's cluster.
pub fn record_rules(program: &str) -> Result<String> {
    let lab = Lab::start(Mode::IptablesNft)?;
    // The comments hold dates and the counters hold traffic, which would differ in each recording.
    // An nfacct match only counts, and needs an object that kube-proxy makes outside its rules.
    lab.master1()
        .sh(&format!(r"{program}-save | sed -E '/^#/d; s/\[[0-9:]+\]$/[0:0]/; s/ -m nfacct --nfacct-name +\S+//'"))
}
