//! The interactive lab.

use std::{process, thread};

use anyhow::Result;
use kptrace_lab::{
    Lab, Options,
    cluster::{Mode, kubelets::KubeletLab},
    host::{self, Host},
    network::plan::Node,
    scenario::{Connect, Scenario, Watching},
    symptom::{Client, Symptom},
    watch,
};

#[derive(clap::Args)]
pub struct Up {
    #[arg(long, value_enum, default_value_t)]
    mode: Mode,
    /// Set up the fault of this file in tests/scenarios, named without `.toml`.
    #[arg(long)]
    scenario: Option<String>,
    /// Set up the fault behind this symptom of the manual.
    #[arg(long, conflicts_with_all = ["scenario", "kubelets"])]
    symptom: Option<String>,
    /// Run real kubelets and containerd, with the image of the kptrace named by $KPTRACE.
    #[arg(long, conflicts_with = "scenario")]
    kubelets: bool,
}

impl Up {
    pub fn run(&self) -> Result<()> {
        if self.kubelets {
            return keep_with_kubelets(&KubeletLab::start(self.mode)?);
        }
        if let Some(name) = &self.symptom {
            let symptom = Symptom::named(name)?;
            return keep(&symptom.set_up(self.mode)?.lab, Node::Master1, &symptom.command, symptom.client.as_ref());
        }
        let Some(name) = &self.scenario else {
            let lab = Lab::with(&Options::new(self.mode, &Node::ALL))?;
            return keep_for_watch(&lab, &Watching::default(), &Connect::default());
        };
        let scenario = Scenario::load(name, self.mode)?;
        keep_for_watch(&scenario.set_up()?.lab, &scenario.watch, &scenario.connect)
    }
}

fn keep_for_watch(lab: &Lab, watch: &Watching, Connect { from, to, source_port, udp, .. }: &Connect) -> Result<()> {
    let source_port = if *source_port == 0 { String::new() } else { format!(" --source-port {source_port}") };
    let connect = format!("{to}{source_port}{}", if udp.is_some() { " --udp" } else { "" });
    keep(lab, watch.on, &format!("watch {}", watch.args.join(" ")), Some(&Client { from: from.clone(), connect }))
}

fn keep(lab: &Lab, node: Node, command: &str, client: Option<&Client>) -> Result<()> {
    let hosts: Vec<_> = lab.network.hosts().map(Host::name).collect();
    let (id, kptrace) = (process::id(), watch::binary()?);
    let exec = format!("{} exec --lab {id}", host::lab_binary()?.display());
    println!("Lab {id} is up in {} mode. Its hosts are {}.", lab.mode, hosts.join(", "));
    println!(
        "\nAs root in a second terminal, run kptrace on {node}:\n\n  {exec} {node} -- {} {command}",
        kptrace.display()
    );
    if let Some(Client { from, connect }) = client {
        println!("\nIn a third, connect from {from}:\n\n  {exec} {from} -- lab connect {connect}");
        println!("\nThen end kptrace with Ctrl-C.");
    }
    println!("\nAny other command works there too, such as `kubectl get pods -A`. Ctrl-C here removes the lab.");
    loop {
        thread::park();
    }
}

/// A signal drops the lab, since its cgroups would outlive this process.
fn keep_with_kubelets(_lab: &KubeletLab) -> Result<()> {
    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
    let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let exec = format!("{} exec --lab {} client --", host::lab_binary()?.display(), process::id());
    println!(
        "The lab is up, with kubelets.

  {exec} kubectl apply -k deploy
  {exec} target/debug/kptrace check --all-nodes

Ctrl-C removes everything."
    );
    signals.forever().next();
    Ok(())
}
