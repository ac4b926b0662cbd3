//! A machine of the lab: anonymous namespaces, kept alive by one [`holder`] process.

pub mod holder;
mod process;
pub mod vm;

use std::{
    env,
    ffi::OsStr,
    fs,
    io::{BufRead, BufReader, Write},
    os::fd::{AsFd, OwnedFd},
    panic,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result, ensure};
pub use process::{Line, Process};
use rustix::{
    process::{Pid, PidfdFlags, geteuid, pidfd_open},
    thread::{ThreadNameSpaceType, UnshareFlags, move_into_thread_name_spaces, unshare_unsafe},
};

use crate::cache;

/// A directory in each host's private `/run`. It is also the home directory of its commands.
pub const FILES: &str = "/run/lab";

/// The host ends when its last clone, and the last [`Process`] started on it, are dropped.
#[derive(Clone)]
pub struct Host(Arc<Held>);

struct Held {
    name: String,
    holder: Child,
    pidfd: OwnedFd,
    /// A PID namespace cannot end before its processes are reaped, so guests must go first.
    _parent: Option<Host>,
}

impl Host {
    /// Makes a machine with its own network, hostname, processes and `/run`.
    pub fn new(name: &str) -> Result<Self> {
        ensure!(geteuid().is_root(), "the lab makes network namespaces, so it must run as root");
        Self::create(name, None)
    }

    /// Makes a container: it has its own network, and this host sees its processes.
    pub fn guest(&self, name: &str) -> Result<Self> {
        Self::create(name, Some(self.clone()))
    }

    fn create(name: &str, parent: Option<Host>) -> Result<Self> {
        let mut command = Command::new(lab_binary()?);
        command.args(["hold", name]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut holder = on_own_thread(|| {
            let mut fresh = UnshareFlags::NEWNET | UnshareFlags::NEWUTS | UnshareFlags::NEWNS;
            match &parent {
                Some(parent) => join(&parent.0.pidfd, ThreadNameSpaceType::PROCESS_ID)?,
                None => fresh |= UnshareFlags::NEWPID,
            }
            // SAFETY: Only unsharing the descriptor table is unsound, and `FILES` is not set.
            unsafe { unshare_unsafe(fresh) }.context("cannot make namespaces")?;
            holder::prepare(name)?;
            command.spawn().context("cannot start the lab binary")
        })?;
        let pidfd = pidfd_open(Pid::from_child(&holder), PidfdFlags::empty())?;
        let stdout = holder.stdout.take().context("the holder has no output")?;
        let host = Self(Arc::new(Held { name: name.into(), holder, pidfd, _parent: parent }));
        let ready = BufReader::new(stdout).read_line(&mut String::new())?;
        ensure!(ready > 0, "host {name} did not start");
        Ok(host)
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The holder's process ID, by which `ip` can name the network namespace.
    pub fn pid(&self) -> u32 {
        self.0.holder.id()
    }

    /// Runs `work` in this host's network. Sockets that it opens stay there.
    pub fn in_network<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            join(&self.0.pidfd, ThreadNameSpaceType::NETWORK)?;
            work()
        })
    }

    /// Starts a command made by [`command`] and collects its output.
    pub fn spawn(&self, command: &mut Command) -> Result<Process> {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Process::new(spawn_in(&self.0.pidfd, command)?, self.clone())
    }

    /// Runs a shell script, which stops at its first failure, and returns what it printed.
    pub fn sh(&self, script: &str) -> Result<String> {
        let mut shell = self.spawn(command("sh")?.args(["-ec", script]))?;
        let status = shell.wait().with_context(|| format!("`{script}` on {}", self.name()))?;
        ensure!(status.success(), "`{script}` on {}: {status}\n{}", self.name(), shell.log());
        Ok(shell.stdout_text())
    }

    /// Runs lines of `ip` arguments. Process IDs in them are those of [`Host::pid`].
    pub fn ip(&self, batch: &str) -> Result<()> {
        let mut ip = command("ip")?;
        ip.args(["-batch", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.in_network(|| ip.spawn().context("cannot run ip"))?;
        child.stdin.take().context("ip has no input")?.write_all(batch.as_bytes())?;
        let output = child.wait_with_output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "ip on {}: {complaint}in:\n{batch}", self.name());
        Ok(())
    }

    /// Sets a value under `/proc/sys/net`, of which each network namespace has its own.
    pub fn set_net_sysctl(&self, path: &str, value: &str) -> Result<()> {
        self.in_network(|| Ok(fs::write(format!("/proc/sys/net/{path}"), value)?))
            .with_context(|| format!("cannot set net/{path} on {}", self.name()))
    }

    /// The path by which this process reaches the host's file `name` in [`FILES`].
    pub fn file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/root{FILES}/{name}", self.pid()).into()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // Waiting closes the holder's input, which ends it. It fails only if already reaped.
        let _ = self.holder.wait();
    }
}

/// A command with a host's environment, which has none of the caller's clusters or proxies.
pub fn command(program: impl AsRef<OsStr>) -> Result<Command> {
    let kubernetes = cache::kubernetes()?.join("bin");
    let system = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    let kept = ["TERM", "LANG", "NO_COLOR", "RUST_BACKTRACE", "RUST_LOG"];
    let mut command = Command::new(program);
    command
        .env_clear()
        .envs(kept.into_iter().filter_map(|name| Some((name, env::var_os(name)?))))
        .env("PATH", format!("{FILES}/bin:{}:{system}", kubernetes.display()))
        .env("HOME", FILES)
        .env("KUBECONFIG", format!("{FILES}/kubeconfig"));
    Ok(command)
}

/// Starts `command` in the namespaces of a holder, in the caller's working directory.
pub fn spawn_in(holder: &OwnedFd, command: &mut Command) -> Result<Child> {
    command.current_dir(env::current_dir()?);
    on_own_thread(|| {
        // SAFETY: Only unsharing the descriptor table is unsound, and `FILES` is not set.
        unsafe { unshare_unsafe(UnshareFlags::FS) }?;
        let all = ThreadNameSpaceType::NETWORK
            | ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME
            | ThreadNameSpaceType::MOUNT
            | ThreadNameSpaceType::PROCESS_ID;
        join(holder, all)?;
        command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))
    })
}

/// The `lab` binary: this program, or the one that cargo built above a test's `deps` directory.
pub fn lab_binary() -> Result<PathBuf> {
    let program = env::current_exe()?;
    Ok(match program.parent() {
        Some(directory) if directory.ends_with("deps") => directory.with_file_name("lab"),
        _ => program,
    })
}

fn join(holder: &OwnedFd, namespaces: ThreadNameSpaceType) -> Result<()> {
    move_into_thread_name_spaces(holder.as_fd(), namespaces).context("cannot enter the host")
}

/// Namespaces belong to threads, so a short-lived one keeps the caller where it is.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|why| panic::resume_unwind(why))
}
