//! The wiring: a LAN with a client and three nodes, a VXLAN overlay, and pods on bridges.

mod overlay;
pub mod plan;
pub mod tcx;

use std::{collections::BTreeMap, os::unix::fs::symlink, path::Path};

use anyhow::{Context, Result, ensure};
use plan::{Addresses, CLIENT, CONTROL_PLANE, Node};

use crate::{
    client::{Dial, Sees},
    cluster::Mode,
    host::{Host, vm},
    wait,
};

/// Nothing in the lab listens on the discard port, so a reset from it shows that a link works.
const CLOSED_PORT: u16 = 9;

pub struct Network {
    pub client: Host,
    lan: Host,
    nodes: BTreeMap<Node, Host>,
    guests: BTreeMap<String, Host>,
    pods_made: BTreeMap<Node, u8>,
}

impl Network {
    /// Builds the LAN and the nodes, on which `iptables` is the backend of `mode`.
    pub fn new(mode: Mode) -> Result<Self> {
        vm::load_node_modules()?;
        let lan = Host::new("lan")?;
        // The LAN is a switch: it must not run the packets that it carries through netfilter.
        lan.set_net_sysctl("bridge/bridge-nf-call-iptables", "0")
            .context("the lab needs the br_netfilter module: run `modprobe br_netfilter`")?;
        lan.set_net_sysctl("bridge/bridge-nf-call-ip6tables", "0")?;
        lan.ip("link add lan type bridge mcast_snooping 0\nlink set lan up")?;
        let mut network = Self {
            client: Host::new("client")?,
            lan,
            nodes: BTreeMap::new(),
            guests: BTreeMap::new(),
            pods_made: BTreeMap::new(),
        };
        network.plug(&network.client, CLIENT)?;
        for node in Node::ALL {
            let host = Host::new(&node.to_string())?;
            choose_iptables(&host, mode)?;
            network.plug(&host, node.addresses())?;
            overlay::join(&host, node)?;
            wait_for_link(&network.client, node.addresses())?;
            network.nodes.insert(node, host);
        }
        Ok(network)
    }

    pub fn node(&self, node: Node) -> &Host {
        &self.nodes[&node]
    }

    /// Finds a node, pod, container, the client or the LAN by its name.
    pub fn host(&self, name: &str) -> Result<&Host> {
        let mut hosts = self.hosts();
        hosts.find(|host| host.name() == name).with_context(|| format!("no host is named {name}"))
    }

    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.nodes.values().chain(self.guests.values()).chain([&self.client, &self.lan])
    }

    /// Connects `host` to the LAN as `eth0`. The LAN's end is named after the host.
    pub fn plug(&self, host: &Host, Addresses { v4, v6 }: Addresses) -> Result<()> {
        let (name, pid) = (host.name(), host.pid());
        self.lan.ip(&format!(
            "link add {name} type veth peer name eth0 netns {pid}
             link set {name} master lan up"
        ))?;
        host.ip(&format!(
            "link set lo up
             address add {v4}/24 dev eth0
             address add {v6}/64 dev eth0 nodad
             link set eth0 up"
        ))?;
        if v4 != CONTROL_PLANE.v4 {
            host.ip(&default_routes(CONTROL_PLANE))?;
        }
        Ok(())
    }

    /// Makes a pod's namespace on `cni0`, by a port named `veth` and the pod's last octet.
    pub fn add_pod(&mut self, name: &str, node: Node) -> Result<(Host, Addresses)> {
        let made = self.pods_made.entry(node).or_default();
        *made += 1;
        let octet = *made + 1;
        let addresses @ Addresses { v4, v6 } = node.pod_subnet(octet);
        let pod = self.add_guest(name, node)?;
        let (pid, mtu) = (pod.pid(), overlay::MTU);
        self.node(node).ip(&format!(
            "link add veth{octet} mtu {mtu} type veth peer name eth0 mtu {mtu} netns {pid}
             link set veth{octet} master cni0 up
             link set veth{octet} type bridge_slave hairpin on"
        ))?;
        pod.ip(&format!(
            "link set lo up
             address add {v4}/24 dev eth0
             address add {v6}/64 dev eth0 nodad
             link set eth0 up
             {}",
            default_routes(node.pod_subnet(1))
        ))?;
        wait_for_link(&pod, node.pod_subnet(1))?;
        Ok((pod, addresses))
    }

    /// Makes `docker0` on the node, and one container at 172.17.0.2 behind it.
    pub fn add_container(&mut self, name: &str, node: Node) -> Result<Host> {
        let container = self.add_guest(name, node)?;
        self.node(node).ip(&format!(
            "link add docker0 type bridge
             link add vethdocker type veth peer name eth0 netns {}
             link set vethdocker master docker0 up
             address add 172.17.0.1/16 dev docker0
             link set docker0 up",
            container.pid()
        ))?;
        container.ip("address add 172.17.0.2/16 dev eth0
             link set eth0 up
             route add default via 172.17.0.1")?;
        Dial::to(([172, 17, 0, 1], CLOSED_PORT).into()).wait_for(&container, &Sees::Refused)?;
        Ok(container)
    }

    /// Gives the node an `eth1` whose gateway, 192.168.60.1, discards all that it is sent.
    pub fn add_dead_end(&self, node: Node) -> Result<()> {
        self.lan.ip(&format!(
            "link add {node}-dead type veth peer name eth1 netns {}
             link set {node}-dead up",
            self.node(node).pid()
        ))?;
        self.node(node).ip(&format!(
            "address add 192.168.60.1{}/24 dev eth1
             link set eth1 up
             neighbour add 192.168.60.1 lladdr 02:00:00:00:60:01 dev eth1 nud permanent",
            node.number()
        ))?;
        wait::until("eth1's carrier", || {
            Ok(self.node(node).sh("ip link show eth1")?.contains("state UP").then_some(()))
        })
    }

    /// Makes a namespace on the node that is wired to nothing yet.
    pub fn add_guest(&mut self, name: &str, node: Node) -> Result<Host> {
        ensure!(self.host(name).is_err(), "a host is already named {name}");
        let guest = self.node(node).guest(name)?;
        self.guests.insert(name.into(), guest.clone());
        Ok(guest)
    }
}

fn default_routes(Addresses { v4, v6 }: Addresses) -> String {
    format!("route add default via {v4}\nroute add default via {v6}")
}

/// A new link carries nothing until the kernel has noticed its carrier, which can take a second.
fn wait_for_link(from: &Host, to: Addresses) -> Result<()> {
    to.both().into_iter().try_for_each(|ip| Dial::to((ip, CLOSED_PORT).into()).wait_for(from, &Sees::Refused))
}

fn choose_iptables(host: &Host, mode: Mode) -> Result<()> {
    let program = format!("/usr/sbin/xtables-{}-multi", mode.iptables_backend());
    ensure!(Path::new(&program).exists(), "{program} is missing: install iptables");
    for family in ["iptables", "ip6tables"] {
        for tool in ["", "-save", "-restore"] {
            symlink(&program, host.file(&format!("bin/{family}{tool}")))?;
        }
    }
    Ok(())
}
