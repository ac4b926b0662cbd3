//! Gets at a pod's network and files without its container runtime, and without running anything in it.

use std::{
    fs::{self, File},
    io::{self, Read},
    net::IpAddr,
    os::fd::AsRawFd,
};

use anyhow::{Context, Result, bail};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::{namespaces, processes};
use crate::netlink::Socket;

const MAX_FILE: u64 = 1 << 20;

/// Runs `work` in the network of the pod that has this address, or with `None` in the node's.
pub fn in_network<T: Send>(pod: Option<IpAddr>, work: impl FnOnce() -> io::Result<T> + Send) -> Result<T> {
    let Some(address) = pod else { return Ok(work()?) };
    let namespace = File::open(network_of(address)?).context("the pod has just ended")?;
    namespaces::enter(&namespace, work).with_context(|| format!("cannot work in the network of the pod {address}"))
}

fn network_of(address: IpAddr) -> Result<String> {
    let mut pods = namespaces::wired_pods(&mut Socket::new()).context("cannot look for pods")?;
    pods.retain(|pod| pod.wiring.addresses.contains(&address));
    match &pods[..] {
        [pod] => Ok(pod.wiring.path.clone()),
        [] => bail!(
            "no network namespace that is wired to this node has the address {address}. The pod may have ended, or may \
             run in a virtual machine or on a device of its own"
        ),
        _ => bail!("{} network namespaces on this node have the address {address}", pods.len()),
    }
}

/// A process's view of the files.
pub struct Root(File);

impl Root {
    /// That of the node's first process, since kptrace may be in a container.
    pub fn of_node() -> Result<Self> {
        File::open("/proc/1/root").map(Self).context("cannot read the node's files")
    }

    /// That of one of its containers. The sandbox has no `/etc/hosts`, so it comes last.
    pub fn of_pod(uid: &str, address: Option<IpAddr>) -> Result<Self> {
        let network = address.map(|address| anyhow::Ok(namespaces::at(network_of(address)?)?)).transpose()?;
        let is_inside = |pid: &u32| match network {
            Some(network) => namespaces::at(format!("/proc/{pid}/ns/net")).is_ok_and(|own| own == network),
            // systemd writes the id with underscores.
            None => fs::read_to_string(format!("/proc/{pid}/cgroup"))
                .is_ok_and(|cgroups| cgroups.replace('_', "-").contains(&format!("pod{uid}"))),
        };
        let roots = processes::ids().filter(is_inside).flat_map(|pid| File::open(format!("/proc/{pid}/root")));
        let usable = roots.map(Self).filter(|root| root.read("/etc/resolv.conf").is_ok());
        usable
            .min_by_key(|root| root.read("/etc/hosts").is_err())
            .context("no process of the pod has an /etc/resolv.conf")
    }

    /// The pod decides what the path leads to. So no link may leave its root, and only a plain file is opened.
    pub fn read(&self, path: &str) -> io::Result<String> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let found = File::from(openat2(&self.0, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)?);
        // The kernel's own files claim to be empty, and some of them block or change when they are read.
        let length = Some(found.metadata()?).filter(fs::Metadata::is_file).ok_or(io::ErrorKind::InvalidData)?.len();
        let mut bytes = Vec::new();
        File::open(format!("/proc/self/fd/{}", found.as_raw_fd()))?
            .take(length.min(MAX_FILE))
            .read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_stays_inside_the_root_and_a_pipe_is_not_opened() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        fs::write(path("real"), "inside").unwrap();
        symlink("/real", path("link")).unwrap();
        symlink("/proc/version", path("outside")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, path("pipe"), Mode::RUSR).unwrap();
        let root = Root(File::open(directory.path()).unwrap());
        assert_eq!(root.read("/link").unwrap(), "inside");
        assert!(root.read("/outside").is_err() && root.read("/pipe").is_err());
    }
}
