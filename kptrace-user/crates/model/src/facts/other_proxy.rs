//! The programs that can serve Services in place of kube-proxy. Every command knows them from this one list.

use std::fmt;

use super::node::Link;

#[derive(Debug, PartialEq, Eq)]
pub struct OtherProxy {
    name: &'static str,
    /// A device that it makes on every node.
    device: &'static str,
    pub means: Means,
    /// Where to look instead.
    pub advice: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Means {
    #[strum(to_string = "eBPF")]
    Ebpf,
    #[strum(to_string = "Open vSwitch")]
    OpenVswitch,
    #[strum(to_string = "its own IPVS services")]
    Ipvs,
}

static ALL: [OtherProxy; 7] = [
    OtherProxy {
        name: "Cilium",
        device: "cilium_host",
        means: Means::Ebpf,
        advice: "In this node's Cilium pod, `cilium-dbg service list` shows the translation and \
                 `cilium-dbg monitor --type drop` its drops.",
    },
    OtherProxy {
        name: "Calico's eBPF data plane",
        device: "bpfin.cali",
        means: Means::Ebpf,
        advice: "In this node's calico-node pod, `calico-node -bpf nat dump` shows the translation.",
    },
    OtherProxy {
        name: "LoxiLB",
        device: "llb0",
        means: Means::Ebpf,
        advice: "In this node's LoxiLB pod, `loxicmd get lb -o wide` shows the translation.",
    },
    OtherProxy {
        name: "kube-router",
        device: "kube-dummy-if",
        means: Means::Ipvs,
        advice: "`ipvsadm -Ln` shows the translation, and kube-router's log says why one is missing.",
    },
    OtherProxy {
        name: "Antrea",
        device: "antrea-gw0",
        means: Means::OpenVswitch,
        advice: "In this node's antrea-agent pod, `antctl get ovsflows` shows the translation.",
    },
    OtherProxy {
        name: "OVN-Kubernetes",
        device: "ovn-k8s-mp0",
        means: Means::OpenVswitch,
        advice: "In this node's ovnkube pod, `ovn-nbctl lb-list` shows the translation.",
    },
    OtherProxy {
        name: "Kube-OVN",
        device: "ovn0",
        means: Means::OpenVswitch,
        advice: "`kubectl ko nbctl lb-list` shows the translation.",
    },
];

impl OtherProxy {
    /// Each has its device beside kube-proxy too, so this counts only where kube-proxy has no rules.
    pub fn among(links: &[Link]) -> Option<&'static Self> {
        ALL.iter().find(|proxy| links.iter().any(|link| link.name == proxy.device))
    }

    pub fn blind_spot(&self) -> String {
        let means = self.means;
        format!(
            "this node runs {self} and has no rules of kube-proxy's, and a translation in {means} is outside kptrace's view"
        )
    }
}

impl fmt::Display for OtherProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
