//! A node's pod bridge and VXLAN device, laid out as flannel does it.

use anyhow::Result;

use super::plan::{Addresses, Node};
use crate::host::Host;

/// Ethernet's 1500 bytes, less VXLAN's headers.
pub const MTU: u16 = 1450;

pub fn join(host: &Host, node: Node) -> Result<()> {
    for sysctl in [
        "ipv4/ip_forward",
        "ipv6/conf/all/forwarding",
        "bridge/bridge-nf-call-iptables",
        "bridge/bridge-nf-call-ip6tables",
    ] {
        host.set_net_sysctl(sysctl, "1")?;
    }
    let (local, bridge, tunnel) = (node.addresses().v4, node.pod_subnet(1), node.tunnel());
    let vxlan = format!("vxlan id 1 local {local} dev eth0 dstport 8472 nolearning udpcsum");
    // A bridge with no address of its own would change it whenever a pod joins.
    let mut batch = format!(
        "link add cni0 address 02:00:00:00:01:0{number} mtu {MTU} type bridge mcast_snooping 0
         address add {}/24 dev cni0
         address add {}/64 dev cni0 nodad
         link set cni0 up
         link add flannel.1 address {} mtu {MTU} type {vxlan}
         address add {}/32 dev flannel.1
         address add {}/64 dev flannel.1 nodad
         link set flannel.1 up\n",
        bridge.v4,
        bridge.v6,
        tunnel_mac(node),
        tunnel.v4,
        tunnel.v6,
        number = node.number(),
    );
    let mut forwarding = String::new();
    for peer in Node::ALL.into_iter().filter(|&peer| peer != node) {
        let (Addresses { v4, v6 }, pods, mac) = (peer.tunnel(), peer.pod_subnet(0), tunnel_mac(peer));
        batch += &format!(
            "neighbour add {v4} lladdr {mac} dev flannel.1 nud permanent
             neighbour add {v6} lladdr {mac} dev flannel.1 nud permanent
             route add {}/24 via {v4} dev flannel.1 onlink
             route add {}/64 via {v6} dev flannel.1\n",
            pods.v4, pods.v6
        );
        forwarding += &format!("bridge fdb add {mac} dev flannel.1 dst {}\n", peer.addresses().v4);
    }
    host.ip(&batch)?;
    host.sh(&forwarding).map(drop)
}

fn tunnel_mac(node: Node) -> String {
    format!("02:00:00:00:00:0{}", node.number())
}
