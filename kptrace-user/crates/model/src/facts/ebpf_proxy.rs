//! The network plugins that can serve Services with eBPF programs, in place of kube-proxy.

use std::fmt;

use super::node::Link;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EbpfProxy {
    Cilium,
    Calico,
}

impl EbpfProxy {
    /// Cilium has its device beside kube-proxy too, so this counts only where kube-proxy has no rules.
    pub fn among(links: &[Link]) -> Option<Self> {
        links.iter().find_map(|link| match link.name.as_str() {
            "cilium_host" => Some(Self::Cilium),
            "bpfin.cali" => Some(Self::Calico),
            _ => None,
        })
    }

    /// Where to look instead.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Cilium => {
                "In this node's Cilium pod, `cilium-dbg service list` shows the translation and \
                 `cilium-dbg monitor --type drop` its drops."
            }
            Self::Calico => "In this node's calico-node pod, `calico-node -bpf nat dump` shows the translation.",
        }
    }

    pub fn blind_spot(self) -> String {
        format!(
            "this node runs {self} and has no rules of kube-proxy's, and a translation in eBPF is outside kptrace's view"
        )
    }
}

impl fmt::Display for EbpfProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cilium => "Cilium",
            Self::Calico => "Calico's eBPF data plane",
        })
    }
}
