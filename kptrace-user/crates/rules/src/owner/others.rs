//! The owners of which little more is known than their names.

use super::{Meaning, Owner};

pub static HOST_PORT: Owner = Owner {
    publishes: Some("a pod's hostPort"),
    ..Owner::new("a pod's hostPort", &["CNI-HOSTPORT-", "CNI-DN-", "KUBE-HP-", "cni_hostport"])
};

pub static PODMAN: Owner =
    Owner { publishes: Some("a port published by Podman"), ..Owner::new("Podman", &["NETAVARK", "netavark"]) };

pub static FAIL2BAN: Owner = Owner {
    meaning: |_| {
        Some(Meaning::Guard {
            reason: "fail2ban has banned this source address.",
            advice: "Lift the ban with fail2ban-client unban ADDRESS, and list the address under ignoreip in its jail.",
        })
    },
    ..Owner::new("fail2ban", &["f2b-"])
};

pub static TAILSCALE: Owner = Owner::new("Tailscale", &["ts-"]);

pub static LIBVIRT: Owner = Owner::new("libvirt", &["LIBVIRT_", "libvirt"]);

pub static CILIUM: Owner = Owner::new("Cilium", &["CILIUM_"]);
