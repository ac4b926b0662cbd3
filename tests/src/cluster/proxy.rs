//! kube-proxy on one node.

use std::{fmt, fs};

use anyhow::{Context, Result};
use rustix::process::Signal;
use serde::Deserialize;

use crate::{
    cache,
    host::{self, FILES, Host, Process, vm::Kernel},
    network::plan::POD_CIDRS,
    wait,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    IptablesNft,
    IptablesLegacy,
    Nftables,
    /// Only in a virtual machine, since not every kernel has it.
    #[value(skip)]
    Ipvs,
}

impl Mode {
    pub const ALL: [Self; 3] = [Self::IptablesNft, Self::IptablesLegacy, Self::Nftables];

    /// kube-proxy refuses nftables mode before Linux 5.13.
    pub fn runs_on(self, kernel: Kernel) -> bool {
        self != Self::Nftables || kernel != Kernel::Linux5_10
    }

    /// The backend of the nodes' `iptables` command.
    pub fn iptables_backend(self) -> &'static str {
        if self == Self::IptablesLegacy { "legacy" } else { "nft" }
    }

    /// A script that prints a node's IPv4 and IPv6 rules.
    pub fn list_rules(self) -> &'static str {
        match self {
            Self::Nftables => "nft list ruleset",
            Self::Ipvs => "ipvsadm --save --numeric",
            _ => "iptables-save; ip6tables-save",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::IptablesNft => "iptables-nft",
            Self::IptablesLegacy => "iptables-legacy",
            Self::Nftables => "nftables",
            Self::Ipvs => "ipvs",
        })
    }
}

/// How one node's kube-proxy differs from the usual.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Run [`cache::OLD_KUBE_PROXY_VERSION`].
    pub old: bool,
    pub args: Vec<String>,
    /// Load the rules that it once wrote for the dashboard instead of running it, which under
    /// emulation takes longer than all the rest of a test. It then counts as frozen.
    #[serde(rename = "saved")]
    pub is_saved: bool,
}

impl Settings {
    pub const SAVED: Self = Self { old: false, args: Vec::new(), is_saved: true };
}

/// In iptables mode. `cargo xtask demo-rules` records them.
const SAVED_RULES: [(&str, &str); 2] = [
    ("iptables", include_str!("../../rules/kube-proxy.save")),
    ("ip6tables", include_str!("../../rules/kube-proxy-ipv6.save")),
];

/// Before 1.24 the kubelet made these chains, and kube-proxy relied on them.
const KUBELET_CHAINS: &str = r#"
for iptables in iptables ip6tables; do
    $iptables -t nat -N KUBE-MARK-DROP
    $iptables -t nat -A KUBE-MARK-DROP -j MARK --or-mark 0x8000
    $iptables -N KUBE-FIREWALL
    $iptables -A KUBE-FIREWALL -m mark --mark 0x8000/0x8000 \
        -m comment --comment "kubernetes firewall for dropping marked packets" -j DROP
    $iptables -A INPUT -j KUBE-FIREWALL
    $iptables -A OUTPUT -j KUBE-FIREWALL
done"#;

pub struct KubeProxy {
    host: Host,
    mode: Mode,
    /// `None` with saved rules.
    process: Option<Process>,
    frozen: bool,
}

impl KubeProxy {
    pub fn start(host: &Host, mode: Mode, settings: &Settings) -> Result<Self> {
        if settings.is_saved {
            for (program, rules) in SAVED_RULES {
                fs::write(host.file("rules.save"), rules)?;
                host.sh(&format!("{program}-restore ~/rules.save"))?;
            }
            return Ok(Self { host: host.clone(), mode, process: None, frozen: true });
        }
        let prefix = if settings.old {
            host.sh(KUBELET_CHAINS)?;
            cache::old_kube_proxy()?
        } else {
            cache::kubernetes()?
        };
        let mut command = host::command(prefix.join("bin/kube-proxy"))?;
        command.args([
            format!("--kubeconfig={FILES}/kubeconfig").as_str(),
            &format!("--cluster-cidr={POD_CIDRS}"),
            match mode {
                Mode::IptablesNft | Mode::IptablesLegacy => "--proxy-mode=iptables",
                Mode::Nftables => "--proxy-mode=nftables",
                Mode::Ipvs => "--proxy-mode=ipvs",
            },
            "--iptables-min-sync-period=0s",
            // With these, kube-proxy leaves machine-wide settings alone.
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0s",
            "--conntrack-tcp-timeout-close-wait=0s",
            "--oom-score-adj=0",
        ]);
        let process = host.spawn(command.args(&settings.args))?;
        Ok(Self { host: host.clone(), mode, process: Some(process), frozen: false })
    }

    /// Stops the process, so that it neither repairs nor updates its rules.
    pub fn freeze(&mut self) -> Result<()> {
        self.frozen = true;
        self.process.as_mut().map_or(Ok(()), |process| process.signal(Signal::STOP))
    }

    pub fn thaw(&mut self) -> Result<()> {
        self.frozen = self.process.is_none();
        self.process.as_mut().map_or(Ok(()), |process| process.signal(Signal::CONT))
    }

    /// Waits until the node's rules contain all of `texts`, unless kube-proxy is frozen.
    pub fn wait_for_rules(&mut self, texts: &[String]) -> Result<()> {
        let Some(process) = self.process.as_mut().filter(|_| !self.frozen) else { return Ok(()) };
        wait::until(&format!("kube-proxy on {} to write {texts:?}", self.host.name()), || {
            process.ensure_running()?;
            let rules = self.host.sh(self.mode.list_rules())?;
            Ok(texts.iter().all(|text| rules.contains(text)).then_some(()))
        })
        .with_context(|| process.log())
    }
}
