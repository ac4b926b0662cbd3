//! Runs the node's own iptables, `ipset` and `nft`, the only programs that kptrace ever starts for rules.

use std::{
    env, io,
    os::unix::process::CommandExt,
    process::{Command, Output, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use model::{facts::rules::Backend, net::Family, text};
use rustix::process::{Pid, Signal, kill_process_group, set_parent_process_death_signal};

/// `iptables-save` takes seconds for the rules of 10,000 Services.
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// The name under which this node has a backend's `iptables`: the plain one, if that is it.
pub fn iptables(backend: Backend, family: Family) -> String {
    let plain = if family == Family::Ipv4 { "iptables" } else { "ip6tables" };
    match run(plain, &["--version"]) {
        Ok(version) if version.contains("nf_tables") == (backend == Backend::IptablesNft) => plain.into(),
        _ => backend.program(family),
    }
}

pub fn save(backend: Backend, family: Family, arguments: &[&str]) -> io::Result<String> {
    run(&format!("{}-save", backend.program(family)), arguments).or_else(|error| match error.kind() {
        // Before 1.8 there was one backend, with no suffix.
        io::ErrorKind::NotFound => run(&format!("{}-save", iptables(backend, family)), arguments),
        _ => Err(error),
    })
}

/// One table of iptables-nft, or one of its chains, as a dump. `iptables-nft-save -t` first fetches
/// every table, which takes seconds on a large node, so it is kept for what `-S` refuses to list.
pub fn list(family: Family, table: &str, chain: Option<&str>) -> io::Result<String> {
    let arguments: Vec<_> =
        ["-t", table, "-S"].into_iter().chain(chain.filter(|name| text::is_plain_name(name))).collect();
    let listed = run(&Backend::IptablesNft.program(family), &arguments);
    match listed {
        Ok(rules) => Ok(format!("*{table}\n{rules}COMMIT\n")),
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(error),
        Err(_) => save(Backend::IptablesNft, family, &["-t", table]),
    }
}

pub fn run(program: &str, arguments: &[&str]) -> io::Result<String> {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    path.push(":/usr/sbin:/sbin");
    let output = output_within(TIME_LIMIT, Command::new(program).args(arguments).env("PATH", path));
    let output = output.map_err(|error| io::Error::new(error.kind(), format!("cannot run {program}: {error}")))?;
    if !output.status.success() {
        return Err(io::Error::other(format!("{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Past the limit the program is killed, with whatever it has started: a node's tool is often a script.
fn output_within(limit: Duration, command: &mut Command) -> io::Result<Output> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    // SAFETY: The closure makes one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let child = command.spawn()?;
    let (group, (sender, output)) = (Pid::from_child(&child), mpsc::channel());
    // A program that is stuck in the kernel does not die at once, so this thread must not be the one to wait.
    thread::Builder::new().name("tool".into()).spawn(move || sender.send(child.wait_with_output()))?;
    output.recv_timeout(limit).unwrap_or_else(|_| {
        kill_process_group(group, Signal::KILL)?;
        Err(io::Error::new(io::ErrorKind::TimedOut, format!("it gave no answer in {limit:?}, and was killed")))
    })
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_script_that_hangs_is_killed_with_its_children() {
        let (mut reader, writer) = io::pipe().unwrap();
        let script = format!(
            "exec 3>/proc/{}/fd/{}; sleep 600; :",
            std::process::id(),
            std::os::fd::AsRawFd::as_raw_fd(&writer)
        );
        let error = output_within(Duration::from_millis(500), Command::new("sh").args(["-c", &script])).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
        drop(writer);
        // The pipe ends only when `sleep`, which has it too, is gone.
        assert_eq!(reader.read(&mut [0]).unwrap(), 0);
    }
}
