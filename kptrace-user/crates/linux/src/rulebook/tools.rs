//! Runs the node's own iptables and `nft`, the only programs that kptrace ever starts for rules.

use std::{
    env, fs, io,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use model::{facts::rules::Backend, net::Family};
use rustix::process::{Pid, Signal, chdir, chroot, kill_process_group, set_parent_process_death_signal};

/// A rule has a text without them, so a report does not wait long for a nicer one.
const TIME_LIMIT: Duration = Duration::from_millis(700);
/// k3s brings its own tools, for a node that has none. They are on no user's PATH.
const K3S_TOOLS: &str = "/var/lib/rancher/k3s/data/current/bin/aux";
/// From a container that shares the node's processes, this is the node's file system.
const NODE_ROOT: &str = "/proc/1/root";

/// The name under which this node has a backend's `iptables`: the plain one, if that is it.
pub fn iptables(backend: Backend, family: Family) -> String {
    let plain = if family == Family::Ipv4 { "iptables" } else { "ip6tables" };
    let name = match run(plain, &["--version"]) {
        Ok(version) if version.contains("nf_tables") == (backend == Backend::IptablesNft) => plain.into(),
        _ => backend.program(family),
    };
    let first = copies(&name).into_iter().next().filter(|(_, path)| path.starts_with(K3S_TOOLS));
    first.map_or(name, |(_, path)| path.display().to_string())
}

/// The first root is the node's, if this process has another.
pub fn roots() -> Vec<&'static Path> {
    let identity = |root| fs::metadata(root).map(|it| (it.dev(), it.ino())).ok();
    let node = identity(NODE_ROOT).filter(|node| Some(*node) != identity("/")).map(|_| NODE_ROOT);
    node.into_iter().chain(["/"]).map(Path::new).collect()
}

/// Each with the root that it is under. The node's own come first: an image's may be of another version.
fn copies(program: &str) -> Vec<(&'static Path, PathBuf)> {
    let path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    let directories = env::split_paths(&path).chain(["/usr/sbin", "/sbin", K3S_TOOLS].map(Into::into));
    let paths: Vec<_> = directories.map(|directory| directory.join(program)).collect();
    let find = |root: &'static Path| {
        let exists =
            |path: &&PathBuf| path.strip_prefix("/").is_ok_and(|path| root.join(path).symlink_metadata().is_ok());
        Some((root, paths.iter().find(exists)?.clone()))
    };
    roots().into_iter().filter_map(find).collect()
}

pub fn run(program: &str, arguments: &[&str]) -> io::Result<String> {
    let mut result = Err(io::ErrorKind::NotFound.into());
    for (root, path) in copies(program) {
        let mut command = Command::new(path);
        if root != Path::new("/") {
            // SAFETY: The closure makes two system calls with constant paths, which is safe between fork and exec.
            unsafe { command.pre_exec(|| Ok(chroot(c"/proc/1/root").and_then(|()| chdir(c"/"))?)) };
        }
        result = output_within(TIME_LIMIT, command.args(arguments));
        if !result.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::TimedOut) {
            break;
        }
    }
    let output = result.map_err(|error| io::Error::new(error.kind(), format!("cannot run {program}: {error}")))?;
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
