//! The commands that install what the `lab` binary needs, and then become it.

use std::{
    fs,
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{
    flags, install,
    product::{self, Profile},
};

pub fn up(sh: &Shell, flags::Lab { mode, scenario, symptom, kubelets }: flags::Lab) -> Result<()> {
    ensure_root("the lab")?;
    install::lab_tools(sh)?;
    let named = [("mode", mode), ("scenario", scenario), ("symptom", symptom)];
    let flags = named.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?)));
    let kptrace = product::binary(sh, Profile::Debug)?;
    build(sh)?;
    eprintln!("Starting the lab");
    become_process(lab(sh, "up").args(flags).args(kubelets.then_some("--kubelets")).env("KPTRACE", kptrace))
}

pub fn faults(sh: &Shell, filter: Option<&str>) -> Result<()> {
    ensure_root("the lab")?;
    install::lab_tools(sh)?;
    become_process(lab(sh, "faults").args(filter))
}

pub fn demo(sh: &Shell) -> Result<()> {
    ensure_root("the demo")?;
    eprintln!("Step 1 of 3: looking for iproute2, iptables and nftables");
    install::network_tools(sh)?;
    eprintln!("Step 2 of 3: building kptrace, which takes a few minutes the first time");
    let kptrace = product::binary(sh, Profile::Debug)?;
    eprintln!("Step 3 of 3: building the lab");
    build(sh)?;
    become_process(lab(sh, "demo").env("KPTRACE", kptrace))
}

pub fn refresh_manual(sh: &Shell) -> Result<()> {
    ensure_root("the lab")?;
    install::lab_tools(sh)?;
    become_process(lab(sh, "manual").env("KPTRACE", product::binary(sh, Profile::Debug)?))
}

pub fn record_demo_rules(sh: &Shell) -> Result<()> {
    ensure_root("the lab")?;
    install::lab_tools(sh)?;
    sh.write_file("tests/rules/kube-proxy-ipv6.save", lab(sh, "rules").arg("--ipv6").read()? + "\n")?;
    Ok(sh.write_file("tests/rules/kube-proxy.save", lab(sh, "rules").read()? + "\n")?)
}

pub fn draw_picture(sh: &Shell) -> Result<()> {
    ensure_root("the lab")?;
    install::lab_tools(sh)?;
    let picture = lab(sh, "picture").env("KPTRACE", product::binary(sh, Profile::Debug)?).read()?;
    Ok(sh.write_file("docs/tui.svg", picture + "\n")?)
}

pub fn bench(sh: &Shell, filter: Option<&str>) -> Result<()> {
    ensure_root("the benchmark")?;
    install::lab_tools(sh)?;
    become_process(lab(sh, "bench").args(filter).env("KPTRACE", product::binary(sh, Profile::Release)?))
}

/// Fails before minutes of installing and compiling, instead of after them.
pub fn ensure_root(what: &str) -> Result<()> {
    ensure!(
        fs::metadata("/proc/self")?.uid() == 0,
        "root is needed for {what}, to make network namespaces and load eBPF programs. \
         Run this again as root, for example behind `sudo -E env \"PATH=$PATH\"`"
    );
    Ok(())
}

/// With cargo's progress in sight.
fn build(sh: &Shell) -> Result<()> {
    Ok(cmd!(sh, "cargo build --package kptrace-lab --bin lab").run()?)
}

fn lab<'a>(sh: &'a Shell, subcommand: &str) -> Cmd<'a> {
    cmd!(sh, "cargo run --quiet --package kptrace-lab --bin lab -- {subcommand}")
}

/// Replaces xtask, so that a signal to this process ID ends the lab itself.
fn become_process(command: Cmd) -> Result<()> {
    Err(Command::from(command).exec()).context("cannot run cargo")
}
