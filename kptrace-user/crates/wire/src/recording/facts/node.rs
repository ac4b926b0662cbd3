//! Facts about devices, routes, sockets and IPVS.

use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;
use model::facts::{ipvs, kube_proxy, node};
use smol_str::SmolStr;

use crate::net::{Address, Mark, Moment, Process, SocketId};

frozen! {
    struct Link = node::Link {
        index: u32,
        name: SmolStr,
        kind: Option<SmolStr>,
        is_up: bool,
        addresses: Vec<IpNet>,
        master: Option<u32>,
        hairpin: Option<bool>,
        calls_iptables: bool,
        tunnel_port: Option<u16>,
        #[serde(skip_serializing_if = "Option::is_none")]
        tunnel_source: Option<IpAddr>,
        #[serde(skip_serializing_if = "Option::is_none")]
        mac: Option<SmolStr>,
        peer_namespace: Option<i32>,
        xdp_program: Option<String>,
    }

    struct Wiring = node::Wiring {
        addresses: Vec<IpAddr>,
        is_uplink: bool,
        path: String,
    }

    struct WiredPod = node::WiredPod {
        device: u32,
        wiring: Wiring,
    }

    struct XfrmPolicy = node::XfrmPolicy {
        source: IpNet,
        destination: IpNet,
        direction: SmolStr,
        index: u32,
        priority: u32,
        blocks: bool,
    }

    struct Listener = node::Listener {
        socket: SocketId,
        address: Address,
        is_ipv6_only: bool,
        queued: u32,
        backlog: Option<u32>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        has_overflows: bool,
    }

    struct Routing = node::Routing {
        rules: Vec<RoutingRule>,
        routes: Vec<Route>,
    }

    struct RoutingRule = node::RoutingRule {
        priority: u32,
        from: Option<IpNet>,
        to: Option<IpNet>,
        mark: Option<(Mark, Mark)>,
        input: Option<SmolStr>,
        is_inverted: bool,
        suppress_prefix: Option<u8>,
        has_other_selectors: bool,
        action: RuleAction,
    }

    enum RuleAction = node::RuleAction { Lookup(u32), Goto(u32), Refuse(Refusal), Nothing, }

    struct Route = node::Route {
        table: u32,
        network: IpNet,
        metric: u32,
        kind: RouteKind,
        gateway: Option<IpAddr>,
        device: Option<u32>,
    }

    enum RouteKind = node::RouteKind { Unicast, Local, Throw, Refuse(Refusal), }

    enum Refusal = node::Refusal { Blackhole, Unreachable, Prohibit, }

    enum NeighbourState = node::NeighbourState { Incomplete, Failed, Known, }

    struct Neighbour = node::Neighbour {
        device: u32,
        ip: IpAddr,
        state: NeighbourState,
    }

    struct Classifier = node::Classifier {
        is_ingress: bool,
        kind: String,
        program: Option<String>,
        preference: Option<u16>,
    }

    struct KubeProxyHealth = kube_proxy::KubeProxyHealth {
        process: Option<Process>,
        is_stopped: bool,
        status: Option<u16>,
        mode: Option<String>,
        min_sync_period: Option<Duration>,
        sync_duration: Option<Duration>,
        idle_since: Option<Moment>,
        #[serde(skip_serializing_if = "Option::is_none")]
        distribution: Option<Distribution>,
    }

    enum Distribution = kube_proxy::Distribution { K3sServer, K3sAgent, Rke2, MicroK8s, }

    struct VirtualService = ipvs::VirtualService {
        protocol: u8,
        address: Address,
        scheduler: String,
        servers: Vec<Server>,
    }

    struct Server = ipvs::Server {
        address: Address,
        weight: u32,
        is_translated: bool,
    }

    struct Balancing = ipvs::Balancing {
        service: Option<VirtualService>,
        elsewhere: Vec<IpAddr>,
    }
}
