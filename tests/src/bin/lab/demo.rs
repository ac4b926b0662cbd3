//! A node that drops a NodePort, from the fault to its fix. It runs on saved kube-proxy rules and so without Kubernetes.
//!
//! Nothing here handles Ctrl-C: every host ends with this process.

use std::fs;

use anyhow::{Context, Result};
use kptrace_lab::{
    Lab,
    client::{Dial, Sees},
    cluster::Mode,
    network::{
        Network,
        plan::{DASHBOARD, NODE_PORT, Node, POD_PORT},
    },
    server::Server,
    watch::{self, Output, RECORDING},
};

const RULES: &str = include_str!("../../../rules/kube-proxy.save");
const FAULT: &str = "iptables -P FORWARD DROP; iptables -F FORWARD";
const NEXT: &str = "
That lab has gone, and has left nothing behind. To try next:

  cargo xtask lab --symptom dns    a lab with real Kubernetes and one fault, to look at by hand
  docs/symptoms.md                 every symptom, and the command for it
  cargo xtask dist                 one static binary, to copy onto a real node";

pub fn run() -> Result<()> {
    println!("\n──── Start three nodes in network namespaces, with rules that kube-proxy wrote.\n");
    println!("The dashboard's pod is on master2, and its NodePort is {NODE_PORT}.");
    let mut network = Network::new(Mode::IptablesNft)?;
    let (pod, _) = network.add_pod(DASHBOARD, Node::Master2)?;
    let _server = Server::on_port(DASHBOARD, POD_PORT).start(&pod)?;
    for node in Node::ALL {
        fs::write(network.node(node).file("rules.save"), RULES)?;
        network.node(node).sh("iptables-restore ~/rules.save")?;
        Dial::to(node.node_port()).wait_for(&network.client, &Sees::greeting(DASHBOARD))?;
    }
    let (master1, greeting) = (network.node(Node::Master1), Sees::greeting(DASHBOARD));

    println!("\n──── Break master1, as a careless firewall script would.\n\nmaster1# {FAULT}");
    master1.sh(FAULT)?;
    trace(&network, Node::Master3, &greeting, "and gets the dashboard")?;
    trace(&network, Node::Master1, &Sees::Timeout, "and gets no answer")?;

    let replayed = Output::of(&watch::replay(master1, &[RECORDING, "--output", "json"])?)?;
    let fix = replayed.only_attempt()?["cause"]["fix"]["command"].as_str().context("kptrace gave no command")?;
    println!("\n──── Apply the fix that kptrace printed.\n\nmaster1# {fix}");
    master1.sh(&format!("{fix}; rm {RECORDING}"))?;
    trace(&network, Node::Master1, &greeting, "again, and now gets the dashboard")?;
    println!("{NEXT}");
    Ok(())
}

fn trace(network: &Network, node: Node, sees: &Sees, in_words: &str) -> Result<()> {
    let args = ["--port", &NODE_PORT.to_string(), "--no-api"];
    println!("\n──── A client connects to {node} {in_words}.\n\n{node}# kptrace watch {}", args.join(" "));
    let mut kptrace = watch::spawn(network.node(node), "text", &[&args[..], &["--write", RECORDING]].concat())?;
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
