//! Runs the lab's tests on Debian's kernels. The suite boots the machine; this fetches its parts.

mod images;

use std::{path::PathBuf, thread};

use anyhow::{Context, Result, anyhow};
use images::{KERNELS, Kernel};
use xshell::{Shell, cmd};

use crate::{
    install, lab,
    product::{self, Profile},
};

/// What CI runs on every kernel.
const SHORT_SET: &str = "kernels::,scenario::silent-master::iptables-nft,scenario::conntrack-full::";
/// Real kube-proxy and systemd are slow to start under emulation, so CI runs them on one kernel.
const SLOW_SET: (&str, &str) = ("6.1", "ipvs::every_command,systemd::");

pub fn run(sh: &Shell, series: &str, filter: Option<&str>) -> Result<()> {
    if (series, filter) == ("all", None) {
        return short_set(sh);
    }
    let known = KERNELS.map(|kernel| kernel.series).join(", ");
    let kernel = KERNELS.into_iter().find(|kernel| kernel.series == series);
    let kernel = kernel
        .with_context(|| format!("there is no kernel {series}: choose one of {known}, or `all` with no filter"))?;
    Parts::install(sh)?.test(sh, kernel, filter)
}

/// Runs the short set on all kernels at once, since each machine has one processor.
pub fn short_set(sh: &Shell) -> Result<()> {
    let parts = &Parts::install(sh)?;
    let outcomes = thread::scope(|scope| {
        let runs = KERNELS.map(|kernel| {
            let sh = sh.clone();
            let (series, more) = SLOW_SET;
            let filter = if kernel.series == series { format!("{SHORT_SET},{more}") } else { SHORT_SET.into() };
            scope.spawn(move || parts.test(&sh, kernel, Some(&filter)))
        });
        runs.map(|run| run.join().unwrap_or_else(|_| Err(anyhow!("a machine's thread panicked"))))
    });
    outcomes.into_iter().collect()
}

/// What is the same for every kernel.
struct Parts {
    kptrace: PathBuf,
    qemu: PathBuf,
    old_nft: PathBuf,
}

impl Parts {
    fn install(sh: &Shell) -> Result<Self> {
        lab::ensure_root("the virtual machine's lab")?;
        install::lab_tools(sh)?;
        install::debian(sh, &[("depmod", "kmod"), ("ipvsadm", "ipvsadm"), ("/lib/systemd/systemd", "systemd")])?;
        Ok(Self {
            kptrace: product::binary(sh, Profile::Debug)?,
            qemu: images::qemu(sh)?,
            old_nft: images::old_nft(sh)?,
        })
    }

    fn test(&self, sh: &Shell, kernel: Kernel, filter: Option<&str>) -> Result<()> {
        cmd!(sh, "cargo test --package kptrace-lab --package xtask --test suite -- {filter...}")
            .env("KPTRACE", &self.kptrace)
            .env("KPTRACE_VM_KERNEL", kernel.install(sh)?)
            .env("KPTRACE_VM_QEMU", &self.qemu)
            .env("KPTRACE_OLD_NFT", &self.old_nft)
            .run()
            .with_context(|| format!("on Linux {}", kernel.series))
    }
}
