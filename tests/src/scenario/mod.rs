//! A scenario: a fault, what the client sees of it, and what kptrace must say. Each is a file in
//! `tests/scenarios`, in the format that `docs/contributing/scenarios.md` describes.

mod agreement;
mod expectation;
mod file;
pub mod pattern;
mod setup;
mod table;
mod timers;

use std::{collections::BTreeMap, env, fs, net::SocketAddr, path::Path};

use anyhow::{Context, Result, anyhow};
use expectation::{Evidence, Expectation};
use libtest_mimic::Trial;
use serde::Deserialize;
use serde_json::Value;
pub use setup::{Stage, Step};
pub use table::table;

use crate::{
    Lab, Options,
    client::{Connection, Dial, Sees},
    cluster::{Mode, proxy::Settings},
    dns,
    host::{FILES, Host, vm::Kernel},
    network::plan::{DASHBOARD, NODE_PORT, Node},
    runner,
    udp::Datagrams,
    watch::{self, Output, RECORDING, Watch},
};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    #[serde(skip)]
    name: String,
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
    /// Run the printed command on the watched node, after which the dashboard must answer. Its undo must bring
    /// the fault back.
    #[serde(default)]
    apply_fix: bool,
    /// Other connections that the fix must mend, or must leave as they are.
    #[serde(default)]
    after_fix: Vec<Connect>,
    /// The command that reloads the firewall, which the fix must survive.
    reload: Option<String>,
    /// `explain` must say that it cannot judge, in these words, where it would otherwise have to agree with the watch.
    explain_doubts: Option<String>,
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
    pub udp: Option<Datagrams>,
    sees: Sees,
}

impl Default for Connect {
    fn default() -> Self {
        Self {
            from: "client".into(),
            to: Node::Master1.node_port(),
            source_port: 0,
            udp: None,
            sees: Sees::greeting(DASHBOARD),
        }
    }
}

impl Connect {
    fn run(&self, lab: &Lab) -> Result<Connection> {
        self.expect(lab, &self.sees)
    }

    fn expect(&self, lab: &Lab, sees: &Sees) -> Result<Connection> {
        Dial { to: self.to, source_port: self.source_port, udp: self.udp }.expect(lab.network.host(&self.from)?, sees)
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
        let stage = self.set_up()?;
        let node = stage.lab.node(self.watch.on);
        let start = |evidence: Evidence, recording: &str| {
            let own = self.watch.args.iter().map(String::as_str);
            Watch::start(node, &own.chain(evidence.flag()).chain(["--write", recording]).collect::<Vec<_>>())
        };
        let watch = start(Evidence::Default, RECORDING)?;
        // A virtual machine is too slow for more than one.
        let is_wanted = |other: &Evidence| {
            // The rule trace follows no datagram.
            let adds_nothing = *other == Evidence::Trace && self.connect.udp.is_some();
            *other != Evidence::Default
                && !adds_nothing
                && self.kernel.is_none()
                && !other.conflicts_with(&self.watch.args)
        };
        let others = Evidence::ALL.into_iter().filter(is_wanted);
        let others: Vec<_> =
            others.map(|other| Ok((other, start(other, &format!("{FILES}/{other:?}.kpt"))?))).collect::<Result<_>>()?;
        let connection = self.connect.run(&stage.lab)?;

        let expectation = self.expect.resolve(self.mode, self.kernel, Evidence::Default);
        let output = watch.conclude(|output| expectation.check(output.only_attempt()?))?;
        let was_skipped = notes_a_skip(output.only_attempt()?);
        for (evidence, other) in others {
            let expectation = self.expect.resolve(self.mode, self.kernel, evidence);
            let check = |attempt: &Value| match evidence {
                Evidence::Trace => expectation.check(attempt),
                // The timer that was skipped may be one that does not matter.
                _ if was_skipped => {
                    expectation.check_gist(attempt).or_else(|_| expectation.after_skip().check_gist(attempt))
                }
                _ => expectation.check_gist(attempt),
            };
            let output = other.conclude(|output| check(output.only_attempt()?));
            output
                .and_then(|output| output.require_no_cause_taken_back())
                .with_context(|| format!("with {evidence}"))?;
        }
        drop(connection);
        output.require_no_cause_taken_back()?;
        output.require_schema()?;
        output.require_same_replay(node)?;
        self.keep_recording(node)?;
        if self.expect.depends_on_a_timer() && self.kernel.is_none() {
            self.check_skipped_timers(node).context("with the timers' tracepoints taken out of the recording")?;
        }
        agreement::require(self, node, output.only_attempt()?)?;
        if self.mode == Mode::IptablesNft && self.kernel.is_none() {
            agreement::require_advice_runs(node, output.only_attempt()?)?;
        }
        if self.apply_fix {
            let attempt = output.only_attempt()?;
            self.check_fix(&stage.lab, &attempt["cause"]["fix"]).with_context(|| attempt.to_string())?;
        }
        Ok(())
    }

    /// For the unit tests, if `KPTRACE_KEEP` names a directory.
    fn keep_recording(&self, node: &Host) -> Result<()> {
        let Some(kept) = env::var_os("KPTRACE_KEEP") else { return Ok(()) };
        let directory = Path::new(&kept).join(format!("scenario/{}/{}", self.name, self.mode));
        fs::create_dir_all(&directory)?;
        fs::copy(node.file("watch.kpt"), directory.join("default.kpt"))?;
        Ok(fs::write(directory.join("default.save"), node.sh("iptables-save")?)?)
    }

    fn check_fix(&self, lab: &Lab, fix: &Value) -> Result<()> {
        let (node, command) = (lab.node(self.watch.on), fix["command"].as_str().context("the fix has no command")?);
        let works = Sees::greeting(if self.connect.udp.is_some() { dns::POD } else { DASHBOARD });
        node.sh(command).context("the fix failed")?;
        // A lookup that has sent its last ARP request would fail the next connection too.
        node.sh("ip neighbour flush nud incomplete")?;
        self.connect.expect(lab, &works).with_context(|| format!("`{command}` did not fix it"))?;
        self.after_fix
            .iter()
            .try_for_each(|other| other.run(lab).map(drop))
            .with_context(|| format!("after `{command}`"))?;
        if let Some(reload) = &self.reload {
            node.sh(reload)?;
            self.connect.expect(lab, &works).with_context(|| format!("`{reload}` undid `{command}`"))?;
        }
        if let Some(undo) = fix["undo"].as_str() {
            node.sh(undo).context("the undo failed")?;
            self.connect.run(lab).with_context(|| format!("`{undo}` did not bring the fault back"))?;
        }
        Ok(())
    }

    /// A real skip is rare, so the lesser reports are required of the recordings on every run.
    fn check_skipped_timers(&self, node: &Host) -> Result<()> {
        for (evidence, name) in [(Evidence::Default, "watch.kpt"), (Evidence::NoHooks, "NoHooks.kpt")] {
            fs::write(node.file("skipped.kpt"), timers::without_tracepoints(&fs::read_to_string(node.file(name))?)?)?;
            let output = Output::of(&watch::replay(node, &[&format!("{FILES}/skipped.kpt"), "--output", "json"])?)?;
            let (attempt, lesser) =
                (output.only_attempt()?, self.expect.resolve(self.mode, None, evidence).after_skip());
            let counted = &output.status("end").context("there is no `end` record")?["lost"]["skipped_tracepoints"];
            let checked = match evidence {
                Evidence::NoHooks => lesser.check_gist(attempt),
                _ if notes_a_skip(attempt) && counted.as_u64() > Some(0) => lesser.check(attempt),
                _ => Err(anyhow!("the skip is not both noted and counted: {counted}")),
            };
            checked.with_context(|| format!("with {evidence}: {attempt}"))?;
        }
        Ok(())
    }
}

fn notes_a_skip(attempt: &Value) -> bool {
    attempt["notes"].as_array().into_iter().flatten().any(|note| note["code"] == "tracepoint-skipped")
}
