//! Where downloaded tools live. xtask, which installs them, compiles this file too.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};

pub const KUBERNETES_VERSION: &str = "1.34.3";

/// This kube-proxy still holds a listening socket on each NodePort.
pub const OLD_KUBE_PROXY_VERSION: &str = "1.23.6";

pub const HELM_VERSION: &str = "4.2.0";

pub const COREDNS_VERSION: &str = "1.8.4";

/// The prefix that holds etcd, kube-apiserver, kube-proxy and kubectl.
pub fn kubernetes() -> Result<PathBuf> {
    prefix("kubernetes", KUBERNETES_VERSION)
}

pub fn old_kube_proxy() -> Result<PathBuf> {
    prefix("kube-proxy", OLD_KUBE_PROXY_VERSION)
}

pub fn coredns() -> Result<PathBuf> {
    prefix("coredns", COREDNS_VERSION)
}

pub fn helm() -> Result<PathBuf> {
    prefix("helm", HELM_VERSION)
}

/// Debian's Prometheus, unpacked.
pub fn prometheus() -> Result<PathBuf> {
    prefix("prometheus", "debian")
}

/// Debian's containerd, runc and CNI plugins, unpacked.
pub fn container_runtime() -> Result<PathBuf> {
    prefix("containerd", "debian")
}

/// Debian's ufw and firewalld, unpacked with what they need.
pub fn firewalls() -> Result<PathBuf> {
    prefix("firewalls", "debian")
}

pub fn prefix(tool: &str, version: &str) -> Result<PathBuf> {
    let home = env::home_dir().context("cannot find the home directory: set HOME")?;
    Ok(home.join(format!(".cache/kptrace/{tool}-{version}")))
}
