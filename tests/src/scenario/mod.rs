//! A scenario: a fault, what the client sees of it, and what kptrace must say. Each is a file in
//! `tests/scenarios`, in the format that `docs/lab.md` describes.

mod expectation;
mod file;
pub mod pattern;
mod setup;
mod skips;
mod table;

use std::{collections::BTreeMap, net::SocketAddr};

use anyhow::{Context, Result};
use expectation::Expectation;
use libtest_mimic::Trial;
use serde::Deserialize;
use serde_json::Value;
pub use setup::Stage;
use setup::Step;
pub use table::table;

use crate::{
    Lab, Options,
    client::{Connection, Dial, Sees},
    cluster::{Mode, proxy::Settings},
    host::vm::Kernel,
    network::plan::{DASHBOARD, NODE_PORT, Node},
    runner,
    watch::{RECORDING, Watch},
};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    #[serde(skip)]
    mode: Mode,
    /// `None` outside a virtual machine.
    #[serde(skip)]
    kernel: Option<Kernel>,
    /// Besides the watched node and the one that the client connects to, which always run it.
    #[serde(default)]
    kube_proxy: BTreeMap<Node, Settings>,
    #[serde(default)]
    setup: Vec<Step>,
    #[serde(default)]
    pub watch: Watching,
    #[serde(default)]
    pub connect: Connect,
    expect: Expectation,
    /// Run the printed command on the watched node, after which the dashboard must answer.
    #[serde(default)]
    apply_fix: bool,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Watching {
    pub on: Node,
    pub args: Vec<String>,
}

impl Default for Watching {
    fn default() -> Self {
        Self { on: Node::Master1, args: vec!["--port".into(), NODE_PORT.to_string()] }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Connect {
    pub from: String,
    pub to: SocketAddr,
    pub source_port: u16,
    sees: Sees,
}

impl Default for Connect {
    fn default() -> Self {
        Self { from: "client".into(), to: Node::Master1.node_port(), source_port: 0, sees: Sees::greeting(DASHBOARD) }
    }
}

impl Connect {
    fn run(&self, lab: &Lab) -> Result<Connection> {
        self.expect(lab, &self.sees)
    }

    fn expect(&self, lab: &Lab, sees: &Sees) -> Result<Connection> {
        Dial { to: self.to, source_port: self.source_port }.expect(lab.network.host(&self.from)?, sees)
    }
}

/// One test, named `scenario::NAME::MODE`, for each scenario and each mode in which it applies.
pub fn trials(check: fn(&Scenario) -> Result<()>) -> Result<Vec<Trial>> {
    let mut trials = Vec::new();
    for name in file::names()? {
        for scenario in file::load(&name, Kernel::running()?)? {
            trials.push(runner::trial(format!("scenario::{name}::{}", scenario.mode), move || check(&scenario)));
        }
    }
    Ok(trials)
}

impl Scenario {
    pub fn load(name: &str, mode: Mode) -> Result<Self> {
        let mut scenarios = file::load(name, Kernel::running()?)?.into_iter();
        scenarios
            .find(|scenario| scenario.mode == mode)
            .with_context(|| format!("{name} does not apply in {mode} mode"))
    }

    fn is_read_only(&self) -> bool {
        self.watch.args.iter().any(|argument| argument == "--read-only")
    }

    /// Builds a lab and breaks it.
    pub fn set_up(&self) -> Result<Stage> {
        let is_dialled = |node: &Node| node.addresses().both().contains(&self.connect.to.ip());
        let involved: Vec<_> = Node::ALL.into_iter().filter(is_dialled).chain([self.watch.on]).collect();
        let mut options = Options::new(self.mode, &involved);
        if self.kernel.is_some() && self.mode == Mode::IptablesNft {
            let is_idle = |node: &Node| !Step::need_kube_proxy(&self.setup, *node);
            options.kube_proxy.extend(involved.into_iter().filter(is_idle).map(|node| (node, Settings::SAVED)));
        }
        options.kube_proxy.extend(self.kube_proxy.clone());
        Stage::build(Lab::with(&options)?, &self.setup).context("in the set-up")
    }

    /// Checks the fault alone, without kptrace.
    pub fn check_fault(&self) -> Result<()> {
        self.connect.run(&self.set_up()?.lab).map(drop)
    }

    pub fn check_diagnosis(&self) -> Result<()> {
        skips::repeat_if_skipped(|| self.diagnose())
    }

    fn diagnose(&self) -> Result<()> {
        let stage = self.set_up()?;
        let node = stage.lab.node(self.watch.on);
        let watch = Watch::start(node, &[&self.watch.args[..], &["--write".into(), RECORDING.into()]].concat())?;
        let read_only = self.is_read_only();
        let start_twin = |flag: &str, applies: bool| {
            let start = || Watch::start(node, &[&self.watch.args[..], &[flag.into()]].concat());
            (applies && self.kernel.is_none()).then(start).transpose()
        };
        let twin = start_twin("--read-only", self.expect.is_firewalls_verdict() && !read_only)?;
        let lean = start_twin("--no-hooks", true)?;
        let connection = self.connect.run(&stage.lab)?;
        if let Some(twin) = twin {
            let expectation = self.expect.resolve(self.mode, self.kernel, true);
            twin.conclude(|output| expectation.check(output.only_attempt()?)).context("with --read-only")?;
        }
        let expectation = self.expect.resolve(self.mode, self.kernel, read_only);
        let output = skips::conclude(watch, |attempt| expectation.check(attempt), skips::lacks_the_timers_drop)?;
        if let Some(lean) = lean {
            let full = output.only_attempt()?;
            let lacks_a_syn = |attempt: &Value| attempt["syns"].as_u64() < full["syns"].as_u64();
            skips::conclude(lean, |attempt| expectation.check_gist(attempt), lacks_a_syn).context("with --no-hooks")?;
        }
        drop(connection);
        output.require_schema()?;
        output.require_same_replay(node)?;
        if self.apply_fix {
            let attempt = output.only_attempt()?;
            let fix = &attempt["cause"]["fix"];
            let command = fix["command"].as_str().with_context(|| format!("the fix has no command: {attempt}"))?;
            node.sh(command).with_context(|| format!("the fix failed: {attempt}\n"))?;
            let retry = self.connect.expect(&stage.lab, &Sees::greeting(DASHBOARD));
            retry.with_context(|| format!("`{command}` did not fix it: {attempt}\n"))?;
        }
        Ok(())
    }
}
