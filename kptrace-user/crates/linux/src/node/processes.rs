//! Finds processes in `/proc`. Their ids are those of kptrace's own PID namespace.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::PathBuf,
};

use model::{facts::node::Process, net::SocketId, text};

pub fn ids() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

pub fn describe(pid: u32) -> Option<Process> {
    let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(Process { pid, process: text::from_c(name.strip_suffix(b"\n")?).into() })
}

/// Each process with each of its sockets.
pub fn sockets() -> impl Iterator<Item = (u32, SocketId)> {
    let inode = |link: PathBuf| link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok().map(SocketId);
    ids().flat_map(move |pid| {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten();
        descriptors.filter_map(move |entry| Some((pid, inode(fs::read_link(entry.ok()?.path()).ok()?)?)))
    })
}

/// systemd keeps a copy of each socket that it passes to a service, so any other holder comes first.
pub fn owner(socket: SocketId) -> Option<Process> {
    let mut holders = sockets().filter(|(_, held)| *held == socket).map(|(pid, _)| pid);
    let first = holders.next()?;
    describe(if first == 1 { holders.next().unwrap_or(first) } else { first })
}

/// As [`owner`], for many sockets in one pass over `/proc`.
pub fn owners(wanted: &HashSet<SocketId>) -> HashMap<SocketId, Process> {
    let mut holders = HashMap::new();
    for (pid, socket) in sockets().filter(|(_, socket)| wanted.contains(socket)) {
        let holder = holders.entry(socket).or_insert(pid);
        if *holder == 1 {
            *holder = pid;
        }
    }
    let mut described = HashMap::new();
    let mut describe = |pid| described.entry(pid).or_insert_with(|| describe(pid)).clone();
    holders.into_iter().filter_map(|(socket, pid)| Some((socket, describe(pid)?))).collect()
}

/// The value of a flag on a process's command line, as `--flag=value` or `--flag value`.
pub fn flag(pid: u32, name: &str) -> Option<String> {
    let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
    let mut words = line.split('\0');
    match words.by_ref().find(|word| word.split('=').next() == Some(name))?.split_once('=') {
        Some((_, value)) => Some(value.into()),
        None => words.next().map(Into::into),
    }
}
