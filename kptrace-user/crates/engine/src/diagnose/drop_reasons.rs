//! What the kernel's drop reasons mean for a Service's packet, where no finder knows more.

use model::report::CauseCode::{self, KernelDrop, QueueDrop, SocketFilter};

use crate::attempt::PacketDrop;

pub struct Meaning {
    pub code: CauseCode,
    pub words: &'static str,
    pub advice: &'static str,
}

pub fn meaning(dropped: PacketDrop) -> Option<&'static Meaning> {
    match dropped.reason() {
        "IP_INHDR" if dropped.seen.time_to_live().is_some_and(|hops| hops <= 1) => Some(&TTL_RAN_OUT),
        "NO_SOCKET" if dropped.seen.tunnel.is_some() => Some(&NO_TUNNEL),
        reason => {
            BY_PREFIX.iter().find(|(prefixes, _)| prefixes.iter().any(|it| reason.starts_with(it))).map(|(_, it)| it)
        }
    }
}

const TTL_RAN_OUT: Meaning = Meaning {
    code: KernelDrop,
    words: "its TTL ran out",
    advice: "Look for a client with a small TTL, such as a traceroute, a rule that sets the TTL, or a routing loop before this node.",
};

const NO_TUNNEL: Meaning = Meaning {
    code: KernelDrop,
    words: "no tunnel listens on its UDP port",
    advice: "Check that this node's tunnel device is up and has the same port as the other nodes' (ip -d link), and restart the CNI's agent.",
};

const BY_PREFIX: &[(&[&str], Meaning)] = &[
    (
        &["QDISC_", "FQ_", "CAKE_"],
        Meaning {
            code: QueueDrop,
            words: "the device's queue did not take it",
            advice: "See whether that queue is full or set to lose packets (tc -s qdisc show), and whether the device has a carrier (ip link). A pod's bandwidth annotation makes such a queue.",
        },
    ),
    (
        &["CPU_BACKLOG"],
        Meaning {
            code: QueueDrop,
            words: "a processor's input queue was full",
            advice: "Raise net.core.netdev_max_backlog, and look for what floods the node.",
        },
    ),
    (
        &["FULL_RING"],
        Meaning {
            code: QueueDrop,
            words: "the device's ring was full",
            advice: "Check the program that reads that device, such as a VPN.",
        },
    ),
    (
        &["SOCKET_BACKLOG", "SOCKET_RCVBUFF"],
        Meaning {
            code: QueueDrop,
            words: "its socket's queue was full",
            advice: "Find why the server is too busy to read, or raise its receive buffer.",
        },
    ),
    (
        &["SOCKET_FILTER", "BPF_CGROUP_"],
        Meaning {
            code: SocketFilter,
            words: "a filter on its socket or cgroup refused it",
            advice: "Look at IPAddressDeny in the process's systemd unit, at the socket's own filter (ss -lnt --bpf), and at the cgroups' programs (bpftool cgroup tree).",
        },
    ),
    (
        &["SECURITY_HOOK"],
        Meaning {
            code: SocketFilter,
            words: "a security module refused it",
            advice: "Look for denials of SELinux or AppArmor in the audit log.",
        },
    ),
    (
        &["NOMEM", "PROTO_MEM", "PFMEMALLOC"],
        Meaning {
            code: KernelDrop,
            words: "the kernel had no memory for it",
            advice: "Look at the node's free memory, and at net.ipv4.tcp_mem.",
        },
    ),
    (
        &["DEV_READY", "NEIGH_DEAD"],
        Meaning {
            code: KernelDrop,
            words: "the device was down, or had only just gone down",
            advice: "Check that the device is up and has a carrier.",
        },
    ),
    (
        &["IP_INHDR"],
        Meaning {
            code: KernelDrop,
            words: "its IP header was invalid",
            advice: "Look for what rewrites packets between the client and this node.",
        },
    ),
    (
        &["IP_LOCAL_SOURCE"],
        Meaning {
            code: KernelDrop,
            words: "the route back to its source is a local one",
            advice: "Look at ip route show table all for a local route that covers the source.",
        },
    ),
    (
        &["IP_INVALID_"],
        Meaning {
            code: KernelDrop,
            words: "an address in it is not allowed there",
            advice: "Check the addresses that the client and any DNAT rule use.",
        },
    ),
    (
        &["IP_LOCALNET"],
        Meaning {
            code: KernelDrop,
            words: "a loopback address cannot be routed",
            advice: "Translate to another address, or set route_localnet for the device.",
        },
    ),
    (
        &["IP_NOPROTO"],
        Meaning {
            code: KernelDrop,
            words: "the kernel does not know its protocol",
            advice: "If that is a tunnel's, restart the CNI's agent, which loads the module.",
        },
    ),
    (
        &["IPV6DISABLED"],
        Meaning {
            code: KernelDrop,
            words: "IPv6 is turned off on that device",
            advice: "Set disable_ipv6 to 0 for it, or give the Service only IPv4.",
        },
    ),
    (
        &["IPV6_BAD_EXTHDR", "IPV6_TOO_MANY"],
        Meaning {
            code: KernelDrop,
            words: "the kernel does not accept its extension headers",
            advice: "Find what adds them, such as segment routing.",
        },
    ),
    (
        &["OTHERHOST"],
        Meaning {
            code: KernelDrop,
            words: "it was sent to another machine's MAC address",
            advice: "Clear the sender's stale ARP or forwarding entry for this node.",
        },
    ),
    (
        &["UNICAST_IN_L2"],
        Meaning {
            code: KernelDrop,
            words: "it came in a broadcast or multicast frame",
            advice: "Set drop_unicast_in_l2_multicast to 0, if a load balancer is meant to send such frames.",
        },
    ),
    (
        &["UNHANDLED_PROTO"],
        Meaning {
            code: KernelDrop,
            words: "no device here takes its VLAN",
            advice: "Compare this node's VLANs with the switch's.",
        },
    ),
    (
        &["PKT_TOO_BIG"],
        Meaning {
            code: KernelDrop,
            words: "it was larger than the next device's MTU",
            advice: "Compare the MTUs along the path.",
        },
    ),
    (&["XFRM_"], Meaning { code: KernelDrop, words: "an IPsec policy forbids it", advice: "Look at ip xfrm policy." }),
    (
        &["XDP"],
        Meaning {
            code: KernelDrop,
            words: "an XDP program dropped it",
            advice: "Find the program with ip link show, and change it where it comes from.",
        },
    ),
    (
        &["TCP_MD5", "TCP_AO", "TCP_AUTH"],
        Meaning {
            code: KernelDrop,
            words: "its TCP signature was missing or wrong",
            advice: "Give both ends the same key. A signed connection cannot pass NAT.",
        },
    ),
    (
        &["TCP_MINTTL"],
        Meaning {
            code: KernelDrop,
            words: "its TTL was below the least that the socket asks for",
            advice: "Connect from the same link, or lower the server's IP_MINTTL.",
        },
    ),
    (
        &["VXLAN_VNI_NOT_FOUND"],
        Meaning {
            code: KernelDrop,
            words: "no device here has its VXLAN id",
            advice: "Compare the ids on both nodes (ip -d link show type vxlan), then delete the wrong device and restart the CNI's agent.",
        },
    ),
    (
        &["VXLAN_INVALID_HDR"],
        Meaning {
            code: KernelDrop,
            words: "its VXLAN header has flags that this device lacks",
            advice: "Make the tunnel's options, such as gbp, the same on all nodes.",
        },
    ),
    (
        &["VXLAN_ENTRY_EXISTS"],
        Meaning {
            code: KernelDrop,
            words: "the tunnel has a fixed entry that puts its sender on another node",
            advice: "Look for two nodes whose tunnels have one MAC address, and restart the CNI's agent here.",
        },
    ),
    (
        &["LOCAL_MAC"],
        Meaning {
            code: KernelDrop,
            words: "its sender has the same MAC address as this device",
            advice: "Nodes that were cloned with one /etc/machine-id get the same address. Give each its own id, and make the device again.",
        },
    ),
    (
        &["IP_TUNNEL_ECN"],
        Meaning {
            code: KernelDrop,
            words: "the congestion bits of the tunnel packet and of its content disagree",
            advice: "Look for what rewrites the TOS byte between the nodes.",
        },
    ),
    (
        &["BRIDGE_INGRESS_STP"],
        Meaning {
            code: KernelDrop,
            words: "the bridge's port is not forwarding",
            advice: "Look at the port's state (bridge link), and turn STP off on a bridge for pods.",
        },
    ),
    (
        &["NO_TX_TARGET"],
        Meaning {
            code: KernelDrop,
            words: "the bridge has no port for it",
            advice: "Check that the pod's device is up and on the bridge (bridge link), and that the sender has no stale neighbour entry (ip neighbour).",
        },
    ),
    (
        &["RECURSION_LIMIT"],
        Meaning {
            code: KernelDrop,
            words: "it went round in a loop of devices",
            advice: "Look for a route that sends a tunnel's own packets into that tunnel.",
        },
    ),
];
