//! Runs a command on a host of a lab that another process keeps up.

use std::{ffi::OsString, fs, os::unix::process::ExitStatusExt, process::ExitCode};

use anyhow::{Context, Result, bail};
use kptrace_lab::host;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use signal_hook::{
    consts::{SIGCHLD, SIGINT, SIGTERM},
    iterator::Signals,
};

#[derive(clap::Args)]
pub struct Exec {
    /// The process ID of `lab up`. Needed only when several labs are up.
    #[arg(long, env = "LAB")]
    lab: Option<i32>,
    /// A node, a pod, `client` or `lan`.
    host: String,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Exec {
    pub fn run(&self) -> Result<ExitCode> {
        let holder = pidfd_open(self.find_holder()?, PidfdFlags::empty())?;
        let mut signals = Signals::new([SIGCHLD, SIGINT, SIGTERM])?;
        let mut command = host::command(&self.command[0])?;
        let mut child = host::spawn_in(&holder, command.args(&self.command[1..]))?;
        loop {
            if let Some(status) = child.try_wait()? {
                let code = status.code().or(status.signal().map(|signal| 128 + signal));
                return Ok(ExitCode::from(code.unwrap_or(1) as u8));
            }
            for signal in signals.wait().filter(|&signal| signal != SIGCHLD) {
                let signal = Signal::from_named_raw(signal).context("unknown signal")?;
                kill_process(Pid::from_child(&child), signal)?;
            }
        }
    }

    /// A host is a `lab hold NAME` process whose parent is `lab up`.
    fn find_holder(&self) -> Result<Pid> {
        let holders: Vec<(i32, i32)> = fs::read_dir("/proc")?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .filter(|&pid| arguments(pid) == ["hold", &self.host])
            .filter_map(|pid| Some((pid, parent(pid)?)))
            .filter(|&(_, owner)| arguments(owner).first().is_some_and(|first| first == "up"))
            .filter(|&(_, owner)| self.lab.is_none_or(|lab| lab == owner))
            .collect();
        match holders[..] {
            [(pid, _)] => Pid::from_raw(pid).context("not a process ID"),
            [] => bail!("no running lab has a host {}: start one with `cargo xtask lab`", self.host),
            _ => {
                let labs: Vec<_> = holders.iter().map(|(_, owner)| owner).collect();
                bail!("several labs are up: choose one of {labs:?} with --lab or $LAB")
            }
        }
    }
}

/// Empty for a process that has just ended.
fn arguments(pid: i32) -> Vec<String> {
    let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    line.split_terminator('\0').skip(1).map(String::from).collect()
}

fn parent(pid: i32) -> Option<i32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
