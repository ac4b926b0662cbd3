//! The interactive lab.

use std::{process, thread};

use anyhow::Result;
use kptrace_lab::{
    Lab, Options,
    cluster::Mode,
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
}

impl Up {
    pub fn run(&self) -> Result<()> {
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
