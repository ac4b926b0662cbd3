//! The interactive lab.

use std::{process, thread};

use anyhow::Result;
use kptrace_lab::{
    Lab, Options,
    cluster::{Mode, kubelets::KubeletLab},
    host::{self, Host},
    network::plan::Node,
    scenario::{Connect, Scenario, Watching},
};

#[derive(clap::Args)]
pub struct Up {
    #[arg(long, value_enum, default_value_t)]
    mode: Mode,
    /// Set up the fault of this file in tests/scenarios, named without `.toml`.
    #[arg(long)]
    scenario: Option<String>,
    /// Run real kubelets and containerd, with the image of the kptrace named by $KPTRACE.
    #[arg(long, conflicts_with = "scenario")]
    kubelets: bool,
}

impl Up {
    pub fn run(&self) -> Result<()> {
        if self.kubelets {
            return keep_with_kubelets(&KubeletLab::start(self.mode)?);
        }
        let Some(name) = &self.scenario else {
            let lab = Lab::with(&Options::new(self.mode, &Node::ALL))?;
            return keep(&lab, &Watching::default(), &Connect::default());
        };
        let scenario = Scenario::load(name, self.mode)?;
        keep(&scenario.set_up()?.lab, &scenario.watch, &scenario.connect)
    }
}

fn keep(lab: &Lab, watch: &Watching, connect: &Connect) -> Result<()> {
    let hosts: Vec<_> = lab.network.hosts().map(Host::name).collect();
    let id = process::id();
    let exec = format!("{} exec --lab {id}", host::lab_binary()?.display());
    let source_port = match connect.source_port {
        0 => String::new(),
        port => format!(" --source-port {port}"),
    };
    println!(
        "Lab {id} is up in {} mode. Its hosts: {}.

  {exec} master1 -- kubectl get services,pods -A
  {exec} {} -- target/debug/kptrace watch {}
  {exec} {} -- lab connect {}{source_port}

--lab is needed only while several labs are up. Ctrl-C removes everything.",
        lab.mode,
        hosts.join(", "),
        watch.on,
        watch.args.join(" "),
        connect.from,
        connect.to,
    );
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
