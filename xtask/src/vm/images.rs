//! What a virtual machine is made of, kept under `~/.cache/kptrace`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{
    cache,
    debian::{self, Release, once},
    install,
    product::Architecture,
};

/// A kernel series, and the Debian release that has it.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub series: &'static str,
    codename: &'static str,
}

pub const KERNELS: [Kernel; 3] =
    [DEBIAN_11, Kernel { series: "6.1", codename: "bookworm" }, Kernel { series: "6.12", codename: "trixie" }];
const DEBIAN_11: Kernel = Kernel { series: "5.10", codename: "bullseye" };

/// The modules that a machine without hardware can use: a third of them all.
const MODULES: [&str; 6] = ["arch", "crypto", "lib", "net", "fs", "drivers/virtio"];
const NETWORK_DRIVERS: [&str; 7] = ["dummy", "geneve", "macvlan", "net_failover", "veth", "virtio_net", "vxlan"];

/// Those that mount the host's files.
const BOOT_MODULES: [&str; 4] = ["virtio_pci", "9pnet_virtio", "9p", "overlay"];

impl Kernel {
    /// Returns the directory that holds `vmlinuz`, `initrd` and `lib/modules`.
    pub fn install(self, sh: &Shell) -> Result<PathBuf> {
        let prefix = once(sh, cache::prefix("linux", self.series)?, |scratch, prefix| {
            eprintln!("Fetching Linux {} from Debian {}", self.series, self.codename);
            let release = Release::open(sh, self.codename, Architecture::X86_64, scratch)?;
            let package = release.first_dependency(sh, "linux-image-amd64")?;
            let version = package.strip_prefix("linux-image-").context("the kernel's package has an odd name")?;
            let modules = MODULES.iter().map(|directory| format!("*/kernel/{directory}/*"));
            let drivers = NETWORK_DRIVERS.iter().map(|name| format!("*/kernel/drivers/net/{name}*"));
            let files: Vec<_> = modules.chain(drivers).chain(["*/vmlinuz-*".into(), "*/modules.*".into()]).collect();
            release.unpack(sh, &[&package], &files, prefix)?;
            if prefix.join("usr/lib").exists() {
                fs::rename(prefix.join("usr/lib"), prefix.join("lib"))?;
            }
            sh.copy_file(prefix.join(format!("boot/vmlinuz-{version}")), prefix.join("vmlinuz"))?;
            Ok(cmd!(sh, "/sbin/depmod --basedir {prefix} {version}").quiet().run()?)
        })?;
        make_initrd(sh, &prefix)?;
        Ok(prefix)
    }
}

/// Returns the prefix of the `nft` that Debian 11's nodes have.
pub fn old_nft(sh: &Shell) -> Result<PathBuf> {
    once(sh, cache::prefix("nftables", DEBIAN_11.codename)?, |scratch, prefix| {
        Release::open(sh, DEBIAN_11.codename, Architecture::X86_64, scratch)?.unpack(
            sh,
            &["nftables", "libnftables1", "libnftnl11"],
            &[],
            prefix,
        )
    })
}

/// Returns QEMU's prefix. It is not installed, since that can remove a newer `qemu-utils`.
pub fn qemu(sh: &Shell) -> Result<PathBuf> {
    if install::exists("/usr/bin/qemu-system-x86_64") {
        return Ok("/".into());
    }
    once(sh, cache::prefix("qemu", "x86")?, |scratch, prefix| {
        debian::unpack_with_dependencies(sh, "qemu-system-x86", scratch, prefix)
    })
}

fn make_initrd(sh: &Shell, prefix: &Path) -> Result<()> {
    let modules = sh.read_dir(prefix.join("lib/modules"))?;
    let version = modules.first().and_then(|path| path.file_name()).context("the kernel has no modules")?;
    let root = sh.create_temp_dir()?;
    let _directory = sh.push_dir(root.path());
    sh.copy_file("/bin/busybox", "busybox")?;
    sh.write_file("init", include_str!("init.sh"))?;
    cmd!(sh, "chmod +x init").quiet().run()?;
    let needed = cmd!(sh, "/sbin/modprobe --dirname {prefix} --set-version {version} --show-depends --all")
        .args(BOOT_MODULES)
        .read()?;
    let mut files: Vec<&str> = Vec::new();
    for file in needed.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim) {
        if !files.contains(&file) {
            let name = format!("module-{:02}", files.len());
            let reader = if file.ends_with(".xz") { "xzcat" } else { "cat" };
            sh.write_file(name, cmd!(sh, "/bin/busybox {reader} {file}").output()?.stdout)?;
            files.push(file);
        }
    }
    let names = cmd!(sh, "ls").read()?;
    let archive = cmd!(sh, "/bin/busybox cpio -o -H newc").stdin(names).output()?.stdout;
    Ok(sh.write_file(prefix.join("initrd"), archive)?)
}
