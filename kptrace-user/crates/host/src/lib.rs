//! What any part of kptrace may ask of the machine that it runs on: the time, its name, a user's
//! file, and stderr.
//!
//! This crate is internal to kptrace, and may change in any release.

pub mod evidence;
pub mod logging;

use std::{
    fs::File,
    io::Read,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use model::time::{Clock, Moment};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use smol_str::SmolStr;

pub fn now() -> Moment {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Moment(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64)
}

pub fn clock() -> Clock {
    Clock { moment: now(), wall: Timestamp::now() }
}

/// The name by which Kubernetes would know this machine, unless told otherwise.
pub fn name() -> SmolStr {
    rustix::system::uname().nodename().to_string_lossy().to_lowercase().into()
}

/// Whether this is root, on a Linux machine that has this address. Connecting a UDP socket sends nothing.
pub fn is_root_at(ip: IpAddr) -> bool {
    let any: IpAddr = if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let source =
        UdpSocket::bind((any, 0)).and_then(|socket| socket.connect((ip, 9)).and_then(|()| socket.local_addr()));
    cfg!(target_os = "linux") && rustix::process::geteuid().is_root() && source.is_ok_and(|source| source.ip() == ip)
}

/// A file that someone saved, in UTF-8 or as its byte order mark says. `-` is standard input.
pub fn read_file(path: &Path, max_mebibytes: u64) -> Result<String> {
    let (limit, mut bytes) = (max_mebibytes << 20, Vec::new());
    let too_large = || format!("{} is larger than the limit of {max_mebibytes} MiB", path.display());
    let unreadable = || format!("cannot read {}", path.display());
    let file =
        File::open(if path == Path::new("-") { Path::new("/dev/stdin") } else { path }).with_context(unreadable)?;
    ensure!(file.metadata()?.len() <= limit, too_large());
    file.take(limit + 1).read_to_end(&mut bytes).with_context(unreadable)?;
    ensure!(bytes.len() as u64 <= limit, too_large());
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Returns how many may now be open.
pub fn allow_many_descriptors() -> u64 {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let allowed =
        if setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).is_ok() { maximum } else { current };
    allowed.unwrap_or(u64::MAX)
}
