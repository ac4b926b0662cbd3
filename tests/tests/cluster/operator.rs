//! What an operator does from a laptop, with the documented roles and no other privilege.

use std::{
    fs,
    process::Command,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, ensure};
pub use kptrace_lab::scenario::pattern::require_words;
use kptrace_lab::{
    cluster::{
        ControlPlane, Mode, User,
        kubelets::{KubeletLab, WORKSPACE},
    },
    host::{self, FILES, Process},
    network::plan::Node,
    scenario::pattern,
    watch::{self, Output, READY, Watch},
};
use serde_json::Value;

const MANUAL: &str = include_str!("../../../docs/cluster.md");

pub type Step = (&'static str, fn(&mut KubeletLab) -> Result<()>);

/// Kubelets are dear to start, so a test has steps that each leave the cluster as they found it.
pub fn walk(mode: Mode, steps: &[Step]) -> Result<()> {
    // The nodes' cgroups are named after this process, and one such lab keeps two processors busy.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let mut lab = KubeletLab::start(mode)?;
    fs::write(lab.client().file("tracer"), ControlPlane::kubeconfig(User::Tracer))?;
    steps.iter().try_for_each(|(name, step)| step(&mut lab).context(*name))
}

pub fn install_agents(lab: &mut KubeletLab) -> Result<()> {
    lab.kubectl(&format!("apply -k {WORKSPACE}/deploy"))?;
    lab.wait_for("the agents", "-n kptrace get pods", |pods| pods.matches("1/1").count() == Node::ALL.len())
}

pub fn bind_roles(lab: &mut KubeletLab) -> Result<()> {
    let bindings: Vec<_> =
        MANUAL.lines().filter(|line| line.starts_with("kubectl ") && line.contains("binding ")).collect();
    ensure!(!bindings.is_empty(), "the manual does not say how to bind the roles");
    lab.client().sh(&bindings.join("\n"))?;
    lab.wait_for("the bindings", "auth can-i list nodes --as tracer --as-group tracers", |said| said.contains("yes"))
}

/// With no capability, and the kubeconfig of that name.
pub fn as_user(user: &str, program: impl AsRef<std::ffi::OsStr>) -> Result<Command> {
    let mut command = host::command("setpriv")?;
    command.args(["--bounding-set=-all", "--inh-caps=-all"]).arg(program).env("KUBECONFIG", format!("{FILES}/{user}"));
    Ok(command)
}

pub fn run(lab: &KubeletLab, user: &str, arguments: &[&str], status: i32) -> Result<Process> {
    let mut process = lab.client().spawn(as_user(user, watch::binary()?)?.args(arguments))?;
    let ended = process.wait()?;
    ensure!(ended.code() == Some(status), "expected status {status}, and found {ended}\n{}", process.log());
    Ok(process)
}

pub fn watch_all(lab: &KubeletLab, arguments: &[&str]) -> Result<Watch> {
    let mut command = as_user("tracer", watch::binary()?)?;
    let mut process = lab.client().spawn(command.args(["watch", "--all-nodes", "--output", "json"]).args(arguments))?;
    process.wait_for_stderr(READY)?;
    Ok(Watch { process })
}

pub fn attempt_from(port: u16, expected: &Value) -> impl Fn(&Output) -> Result<()> {
    move |output| {
        let attempts = output.attempts();
        pattern::require(
            expected,
            attempts.iter().find(|it| it["client"]["port"] == port).context("there is no attempt")?,
        )
    }
}
