//! The first process of a host, which lives until its input closes.
//!
//! Only the lab's owner holds the other end of that pipe. When the owner dies, even by `kill -9`,
//! the holder exits, the kernel kills the rest of its PID namespace, and the devices, rules and
//! files go with the namespaces.

use std::{fs, io, os::unix::fs::symlink, path::Path};

use anyhow::{Context, Result, ensure};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};

use super::{FILES, lab_binary};

/// Sets up the calling thread's new namespaces, for the holder to inherit.
pub(super) fn prepare(hostname: &str) -> Result<()> {
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .context("cannot make the mounts private")?;
    rustix::system::sethostname(hostname.as_bytes())?;
    mount("tmpfs", "/run", "tmpfs", MountFlags::empty(), c"mode=755")?;
    // sysfs shows the devices of the namespace that mounted it.
    mount("sysfs", "/sys", "sysfs", MountFlags::RDONLY, None).context("cannot mount /sys")?;
    fs::create_dir_all(format!("{FILES}/bin"))?;
    symlink(lab_binary()?, format!("{FILES}/bin/lab"))?;
    for devices in ["all", "default"] {
        fs::write(format!("/proc/sys/net/ipv6/conf/{devices}/accept_dad"), "0")?;
        // A new namespace copies the machine's IPv4 settings, which must not decide a test.
        fs::write(format!("/proc/sys/net/ipv4/conf/{devices}/rp_filter"), "0")?;
        fs::write(format!("/proc/sys/net/ipv4/conf/{devices}/forwarding"), "0")?;
    }
    Ok(())
}

/// The body of `lab hold`.
pub fn hold() -> Result<()> {
    // Run by hand, the mount below would land in the machine's own namespace.
    ensure!(Path::new(FILES).exists(), "`lab hold` is for the lab's own use");
    // procfs shows the PID namespace of the process that mounts it, so only the holder can.
    mount("proc", "/proc", "proc", MountFlags::empty(), None).context("cannot mount /proc")?;
    println!("ready");
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
