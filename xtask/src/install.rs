//! Installs missing tools: Debian's with apt-get, the rest under `~/.cache/kptrace`.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::{
    cache,
    debian::{once, unpack_all},
};

const BPF_LINKER_VERSION: &str = "0.13.0";
const ETCD_VERSION: &str = "3.4.16";

/// The LLVM that the compiler uses, which the linker has to match.
pub const LLVM: &str = "22";

/// Installs the package of each `(program, package)` whose program is missing.
pub fn debian(sh: &Shell, wanted: &[(&str, &str)]) -> Result<()> {
    let missing: Vec<_> = wanted.iter().filter(|(program, _)| !exists(program)).map(|(_, package)| *package).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let advice = || format!("install these packages, or your system's equivalents: {}", missing.join(" "));
    ensure!(exists("apt-get"), advice());
    let missing = &missing;
    cmd!(sh, "apt-get update -qq").run().with_context(advice)?;
    cmd!(sh, "apt-get install -qq --yes --no-install-recommends {missing...}")
        .env("DEBIAN_FRONTEND", "noninteractive")
        .run()
        .with_context(advice)
}

/// Unpacks Debian packages that would start a service if they were installed.
pub fn unpacked(sh: &Shell, prefix: &Path, packages: &[&str]) -> Result<()> {
    let fill = |downloads: &Path, prefix: &Path| {
        let _there = sh.push_dir(downloads);
        let download = || cmd!(sh, "apt-get download -qq {packages...}").run();
        download().or_else(|_| cmd!(sh, "apt-get update -qq").run().and_then(|()| download()))?;
        unpack_all(sh, downloads, &[], prefix)
    };
    once(sh, prefix.into(), fill).map(drop)
}

/// What a lab needs without Kubernetes.
pub fn network_tools(sh: &Shell) -> Result<()> {
    debian(sh, &[("ip", "iproute2"), ("xtables-nft-multi", "iptables"), ("nft", "nftables")])
}

/// What the whole lab, its scenarios and its tests need.
pub fn lab_tools(sh: &Shell) -> Result<()> {
    network_tools(sh)?;
    debian(
        sh,
        &[
            ("bpftool", "bpftool"),
            ("conntrack", "conntrack"),
            ("dnsmasq", "dnsmasq-base"),
            ("ethtool", "ethtool"),
            ("ipset", "ipset"),
            ("microsocks", "microsocks"),
            ("openssl", "openssl"),
            ("setpriv", "util-linux"),
            ("sysctl", "procps"),
            ("tcpdump", "tcpdump"),
            ("tinyproxy", "tinyproxy-bin"),
            ("tmux", "tmux"),
            ("tshark", "tshark"),
        ],
    )?;
    crate::image::install_runtime(sh)?;
    unpacked(sh, &cache::prometheus()?, &["prometheus"])?;
    firewalls(sh)?;
    let mut packages = vec![format!("etcd={ETCD_VERSION}")];
    packages
        .extend(["server", "node", "client"].map(|part| format!("kubernetes-{part}={}", cache::KUBERNETES_VERSION)));
    conda(sh, &cache::kubernetes()?, "bin/kube-apiserver", &packages)?;
    conda(sh, &cache::coredns()?, "bin/coredns", &[format!("coredns={}", cache::COREDNS_VERSION)])?;
    conda(sh, &cache::helm()?, "bin/helm", &[format!("kubernetes-helm={}", cache::HELM_VERSION)])?;
    let old = format!("kubernetes-node={}", cache::OLD_KUBE_PROXY_VERSION);
    conda(sh, &cache::old_kube_proxy()?, "bin/kube-proxy", &[old])
}

fn firewalls(sh: &Shell) -> Result<()> {
    debian(sh, &[("/usr/bin/python3", "python3"), ("/usr/share/doc/libglib2.0-0", "libglib2.0-0")])?;
    let packages = "ufw firewalld python3-firewall python3-nftables python3-dbus python3-gi gir1.2-glib-2.0 \
                    libgirepository-1.0-1 dbus-daemon dbus-bin dbus-system-bus-common libdbus-1-3";
    unpacked(sh, &cache::firewalls()?, &packages.split(' ').collect::<Vec<_>>())
}

/// Returns the directory that holds `bpf-linker`.
pub fn bpf_linker(sh: &Shell) -> Result<PathBuf> {
    debian(sh, &[(&format!("llvm-objcopy-{LLVM}"), &format!("llvm-{LLVM}"))])?;
    let root = cache::prefix("bpf-linker", BPF_LINKER_VERSION)?;
    if !root.join("bin/bpf-linker").exists() {
        let prefix = format!("/usr/lib/llvm-{LLVM}");
        debian(sh, &[(&format!("{prefix}/lib/libLLVM.so"), &format!("llvm-{LLVM}-dev"))])?;
        // LLVM does the work, so an optimised linker would only take longer to build.
        cmd!(sh, "cargo install --debug bpf-linker --version {BPF_LINKER_VERSION} --root {root}")
            .args(["--no-default-features", "--features", &format!("llvm-{LLVM}")])
            .env("LLVM_PREFIX", prefix)
            .run()?;
    }
    Ok(root.join("bin"))
}

/// Returns the standard library's source: the toolchain's own copy, or else conda-forge's.
pub fn rust_source(sh: &Shell, version: &str) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let own = sysroot(sh)?.join(LIBRARY);
    let prefix = cache::prefix("rust-src", version)?;
    let add_component = || cmd!(sh, "rustup component add rust-src").run().is_ok();
    if own.exists() || (!prefix.join(LIBRARY).exists() && add_component() && own.exists()) {
        return Ok(own);
    }
    conda(sh, &prefix, LIBRARY, &["--no-deps".into(), format!("rust-src={version}")])?;
    Ok(prefix.join(LIBRARY))
}

pub fn rust_target(sh: &Shell, target: &str) -> Result<()> {
    if !sysroot(sh)?.join("lib/rustlib").join(target).exists() {
        cmd!(sh, "rustup target add {target}").run()?;
    }
    Ok(())
}

fn sysroot(sh: &Shell) -> Result<PathBuf> {
    Ok(cmd!(sh, "rustc --print sysroot").read()?.into())
}

/// Installs conda-forge packages into `prefix`, unless it already has the file `proof`.
fn conda(sh: &Shell, prefix: &Path, proof: &str, packages: &[String]) -> Result<()> {
    if prefix.join(proof).exists() {
        return Ok(());
    }
    if !exists("micromamba") {
        bail!(
            "micromamba is needed to fetch {} from conda-forge. It is a single binary: put it on \
             PATH as https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html \
             describes, and run this again",
            packages.join(" ")
        );
    }
    // An interrupted installation leaves a prefix that micromamba refuses to reuse.
    sh.remove_path(prefix)?;
    cmd!(sh, "micromamba create --quiet --yes --prefix {prefix}")
        .args(["--override-channels", "--channel", "conda-forge"])
        .args(packages)
        .run()?;
    Ok(())
}

/// Whether `program` is an existing absolute path, on PATH, or among the administrator's tools.
pub fn exists(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut directories = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    directories.any(|directory| directory.join(program).exists())
}
