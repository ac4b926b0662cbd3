//! Facts about the node's devices, routes, sockets and processes.

use std::net::IpAddr;

use ipnet::IpNet;
use smol_str::SmolStr;

use crate::net::{Address, Mark, SocketId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: SmolStr,
    /// Such as `veth` or `vxlan`. A physical device has none.
    pub kind: Option<SmolStr>,
    pub is_up: bool,
    pub addresses: Vec<IpNet>,
    /// The index of its bridge or bond.
    pub master: Option<u32>,
    /// For a bridge port, whether a frame may leave by the port that it came in by.
    pub hairpin: Option<bool>,
    /// For a bridge, whether it sends frames through iptables whatever the sysctl says.
    pub calls_iptables: bool,
    /// For a VXLAN or Geneve device, its UDP port.
    pub tunnel_port: Option<u16>,
    /// For a VXLAN device, the address that it is set to send from.
    pub tunnel_source: Option<IpAddr>,
    pub mac: Option<SmolStr>,
    /// The node's id for the namespace at the other end of a veth.
    pub peer_namespace: Option<i32>,
    pub xdp_program: Option<String>,
}

impl Link {
    pub fn is_kind(&self, kind: &str) -> bool {
        self.kind.as_deref() == Some(kind)
    }

    /// A node that is itself a container has a veth too, but with its own address.
    pub fn leads_to_pod(&self) -> bool {
        let is_subnet = |it: &IpNet| it.prefix_len() < it.max_prefix_len() && !crate::net::is_link_local(it.addr());
        self.peer_namespace.is_some() && !self.addresses.iter().any(is_subnet)
    }

    pub fn is_tunnel(&self) -> bool {
        matches!(self.kind.as_deref(), Some("vxlan" | "geneve" | "ipip" | "ip6tnl" | "wireguard"))
    }
}

/// Another namespace that a veth or netkit pair joins straight to the node.
#[derive(Clone, Debug, PartialEq)]
pub struct Wiring {
    pub addresses: Vec<IpAddr>,
    /// Whether the node's end has a subnet address, as a node's own uplink has when the node is
    /// itself a container. A pod's link has none.
    pub is_uplink: bool,
    /// A file that `nsenter --net` takes.
    pub path: String,
}

/// A pod or a container, as the node reaches it.
#[derive(Clone, Debug, PartialEq)]
pub struct WiredPod {
    /// The index of the node's end of its veth or netkit pair.
    pub device: u32,
    pub wiring: Wiring,
}

/// A policy of IPsec's.
#[derive(Clone, Debug, PartialEq)]
pub struct XfrmPolicy {
    pub source: IpNet,
    pub destination: IpNet,
    /// As `ip xfrm` names it: `in`, `out` or `fwd`.
    pub direction: SmolStr,
    pub index: u32,
    pub priority: u32,
    /// Otherwise it allows, and may demand encryption.
    pub blocks: bool,
}

/// A listening TCP socket, or a UDP socket that takes datagrams from anyone.
#[derive(Clone, Debug, PartialEq)]
pub struct Listener {
    pub socket: SocketId,
    pub address: Address,
    pub is_ipv6_only: bool,
    /// Connections that wait for `accept`. In UDP, the bytes that wait to be read.
    pub queued: u32,
    /// `None` if the kernel could only be asked by loading a module, and in UDP.
    pub backlog: Option<u32>,
    /// Whether it has ever dropped a SYN, in a namespace where a queue has overflowed. Without a backlog, only
    /// the second is known.
    pub has_overflows: bool,
}

impl Listener {
    pub fn takes(&self, destination: Address) -> bool {
        let ip = self.address.ip.to_canonical();
        let is_wildcard =
            ip.is_unspecified() && (ip.is_ipv4() == destination.ip.is_ipv4() || ip.is_ipv6() && !self.is_ipv6_only);
        self.address.port == destination.port && (ip == destination.ip || is_wildcard)
    }

    pub fn is_full(&self) -> bool {
        self.backlog.map_or(self.queued > 0 && self.has_overflows, |backlog| self.queued > backlog)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    pub process: String,
}

impl std::fmt::Display for Process {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (pid {})", self.process, self.pid)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Routing {
    /// In the order in which the kernel tries them.
    pub rules: Vec<RoutingRule>,
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RoutingRule {
    pub priority: u32,
    pub from: Option<IpNet>,
    pub to: Option<IpNet>,
    /// The value and its mask.
    pub mark: Option<(Mark, Mark)>,
    pub input: Option<SmolStr>,
    pub is_inverted: bool,
    /// Routes with a prefix this short or shorter are passed over.
    pub suppress_prefix: Option<u8>,
    /// Whether it also selects by something not listed here.
    pub has_other_selectors: bool,
    pub action: RuleAction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RuleAction {
    Lookup(u32),
    Goto(u32),
    Refuse(Refusal),
    #[default]
    Nothing,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub table: u32,
    pub network: IpNet,
    pub metric: u32,
    pub kind: RouteKind,
    pub gateway: Option<IpAddr>,
    /// `None` for a route with several next hops.
    pub device: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouteKind {
    Unicast,
    Local,
    /// Go on with the next rule.
    Throw,
    Refuse(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    Blackhole,
    Unreachable,
    Prohibit,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NeighbourState {
    Incomplete,
    Failed,
    Known,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Neighbour {
    /// The device's index.
    pub device: u32,
    pub ip: IpAddr,
    pub state: NeighbourState,
}

/// A tc filter or tcx program.
#[derive(Clone, Debug, PartialEq)]
pub struct Classifier {
    pub is_ingress: bool,
    /// Such as `bpf`, `u32` or `tcx`.
    pub kind: String,
    pub program: Option<String>,
    /// A tc filter's preference, by which it is deleted.
    pub preference: Option<u16>,
}

impl Refusal {
    pub fn name(self) -> &'static str {
        match self {
            Self::Blackhole => "blackhole",
            Self::Unreachable => "unreachable",
            Self::Prohibit => "prohibit",
        }
    }
}
