//! Facts about what Kubernetes intends.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use model::facts::cluster;
use smol_str::SmolStr;

use crate::net::{Address, Family, Moment, ObjectName, Source};

frozen! {
    struct ServiceLookup = cluster::ServiceLookup {
        source: Source,
        is_live: bool,
        wrong_cluster: Option<String>,
        matches: Vec<ServicePort>,
        node: Option<SmolStr>,
        deleted_at: Option<Moment>,
    }

    struct ServicePort = cluster::ServicePort {
        name: ObjectName,
        port_name: Option<SmolStr>,
        role: Role,
        families: Vec<Family>,
        selector: BTreeMap<String, String>,
        is_external_policy_local: bool,
        is_internal_policy_local: bool,
        source_ranges: Vec<IpNet>,
        endpoints: Option<Vec<Endpoint>>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        former_endpoints: Vec<(Moment, Endpoint)>,
        changed_at: Option<Moment>,
        #[serde(skip_serializing_if = "Option::is_none")]
        written_at: Option<Moment>,
        #[serde(skip_serializing_if = "Option::is_none")]
        proxy_name: Option<SmolStr>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_dns: bool,
    }

    enum Role = cluster::Role { Endpoint, ClusterIp, ExternalIp, LoadBalancer, NodePort, }

    struct Endpoint = cluster::Endpoint {
        address: Address,
        is_usable: bool,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_terminating: bool,
        pod: Option<ObjectName>,
        node: Option<SmolStr>,
    }

    struct Node = cluster::Node {
        name: SmolStr,
        addresses: Vec<IpAddr>,
        pod_networks: Vec<IpNet>,
    }

    struct PortUse = cluster::PortUse {
        service: ObjectName,
        kind: PortKind,
        protocol: SmolStr,
        node_port: Option<u16>,
    }

    struct OfferedPort = cluster::OfferedPort {
        service: ObjectName,
        protocol: SmolStr,
        port: u16,
        is_node_port: bool,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_load_balancer: bool,
    }

    enum PortKind = cluster::PortKind { NodePort, Port, TargetPort, }

    struct Pod = cluster::Pod {
        name: ObjectName,
        is_ready: bool,
        state: String,
        ports: Vec<u16>,
        #[serde(default)]
        probed_ports: Vec<u16>,
        #[serde(default)]
        addresses: Vec<IpAddr>,
        #[serde(default)]
        is_terminating: bool,
    }
}
