//! Facts about what Kubernetes intends.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use smol_str::SmolStr;

use super::ObjectName;
use crate::{
    net::{Address, Family},
    time::Moment,
};

/// Where knowledge of a Service comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Api,
    File,
    Rules,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceLookup {
    /// `Rules` when there is neither an API server nor a file, and so no matches.
    pub source: Source,
    /// Whether this is what the API server says now, rather than a copy that may be outdated.
    pub is_live: bool,
    /// The API server's address, if it is not used because this node is not one of its Nodes.
    pub wrong_cluster: Option<String>,
    /// The most specific first.
    pub matches: Vec<ServicePort>,
    /// This node's name in the cluster, if its Node could be read.
    pub node: Option<SmolStr>,
    /// When a Service was last deleted, if one was while kptrace ran.
    pub deleted_at: Option<Moment>,
}

impl ServiceLookup {
    /// When this last changed, if it did while kptrace ran.
    pub fn changed_at(&self) -> Option<Moment> {
        match &self.matches[..] {
            [] => self.deleted_at,
            matches => matches.iter().filter_map(|port| port.changed_at).max(),
        }
    }
}

/// One port of a Service, and what a destination is to it.
#[derive(Clone, Debug, PartialEq)]
pub struct ServicePort {
    pub name: ObjectName,
    pub port_name: Option<SmolStr>,
    pub role: Role,
    pub families: Vec<Family>,
    pub selector: BTreeMap<String, String>,
    pub is_external_policy_local: bool,
    pub is_internal_policy_local: bool,
    /// Those of the destination's family.
    pub source_ranges: Vec<IpNet>,
    /// Those of the destination's family; `None` if they could not be read.
    pub endpoints: Option<Vec<Endpoint>>,
    /// Endpoints as they were before a recent change, each with the moment of that change. Oldest first.
    pub former_endpoints: Vec<(Moment, Endpoint)>,
    /// When it or its endpoints last changed, if they did while kptrace ran.
    pub changed_at: Option<Moment>,
    /// The same by the API server's own dates, if that was shortly before they were listed.
    pub written_at: Option<Moment>,
    /// The label `service.kubernetes.io/service-proxy-name`, with which kube-proxy leaves the Service to another.
    pub proxy_name: Option<SmolStr>,
    /// By its number or its `appProtocol`.
    pub is_dns: bool,
}

impl ServicePort {
    pub fn endpoint(&self, address: Address) -> Option<&Endpoint> {
        self.endpoints.iter().flatten().find(|endpoint| endpoint.address == address)
    }

    /// What the address last was, if it is no endpoint now.
    pub fn former_endpoint(&self, address: Address) -> Option<&Endpoint> {
        self.former_endpoints.iter().map(|(_, endpoint)| endpoint).rfind(|endpoint| endpoint.address == address)
    }

    /// Whether kube-proxy should use the address now, or should have at `moment`.
    pub fn is_or_was_usable(&self, address: Address, moment: Moment) -> bool {
        let former = self.former_endpoints.iter().filter(|(until, _)| *until > moment).map(|(_, endpoint)| endpoint);
        self.endpoints.iter().flatten().chain(former).any(|endpoint| endpoint.address == address && endpoint.is_usable)
    }

    /// Whether a load balancer's source ranges leave this client out.
    pub fn excludes(&self, client: IpAddr) -> bool {
        let is_limited = self.role == Role::LoadBalancer && !self.source_ranges.is_empty();
        is_limited && !self.source_ranges.iter().any(|range| range.contains(&client))
    }

    pub fn usable_endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.endpoints.iter().flatten().filter(|endpoint| endpoint.is_usable)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// The destination needs no translation: it is an endpoint already.
    Endpoint,
    ClusterIp,
    ExternalIp,
    LoadBalancer,
    /// By its number alone: whether the address is the node's is for the diagnosis to say.
    NodePort,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub address: Address,
    /// Ready, or else terminating and still serving where kube-proxy has no ready one to choose.
    pub is_usable: bool,
    pub is_terminating: bool,
    pub pod: Option<ObjectName>,
    pub node: Option<SmolStr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: SmolStr,
    pub addresses: Vec<IpAddr>,
    /// Its `podCIDRs`, which some CNIs do not go by.
    pub pod_networks: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PortUse {
    pub service: ObjectName,
    pub kind: PortKind,
    pub protocol: SmolStr,
    pub node_port: Option<u16>,
}

/// A port of a Service, of any protocol.
#[derive(Clone, Debug, PartialEq)]
pub struct OfferedPort {
    pub service: ObjectName,
    /// As Kubernetes writes it, such as `UDP`.
    pub protocol: SmolStr,
    pub port: u16,
    pub is_node_port: bool,
    /// Whether it is offered at a load balancer's address, which may be a real machine's.
    pub is_load_balancer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PortKind {
    NodePort,
    Port,
    TargetPort,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub name: ObjectName,
    pub is_ready: bool,
    /// Its phase, or why a container waits, such as `CrashLoopBackOff`.
    pub state: String,
    /// The TCP ports that its containers declare.
    pub ports: Vec<u16>,
    /// The ports to which the kubelet connects, for its startup, readiness and liveness probes.
    pub probed_ports: Vec<u16>,
    /// None for a Pod that has ended, or that uses its node's.
    pub addresses: Vec<IpAddr>,
    pub is_terminating: bool,
}
