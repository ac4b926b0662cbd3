//! Reduces Kubernetes objects to what the catalog keeps.

use std::net::IpAddr;

use k8s_openapi::{
    api::{core::v1 as core, discovery::v1::EndpointSlice},
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use model::{
    facts::{
        ObjectName,
        cluster::{Endpoint, Pod, Role},
    },
    net::{Address, Family},
};
use smol_str::SmolStr;

use super::catalog::{Port, Service, Slice};

pub fn name(metadata: &ObjectMeta) -> ObjectName {
    ObjectName {
        namespace: metadata.namespace.as_deref().unwrap_or("default").into(),
        name: metadata.name.as_deref().unwrap_or_default().into(),
    }
}

fn port_name(name: &Option<String>) -> Option<SmolStr> {
    name.as_deref().filter(|name| !name.is_empty()).map(Into::into)
}

fn port_number(number: i32) -> Option<u16> {
    number.try_into().ok().filter(|number| *number != 0)
}

pub fn service(service: core::Service) -> Service {
    let spec = service.spec.unwrap_or_default();
    let ingress = service.status.and_then(|status| status.load_balancer?.ingress).unwrap_or_default();
    // kube-proxy writes no rule for a load balancer that proxies connections itself.
    let balancers = ingress
        .into_iter()
        .filter(|ingress| ingress.ip_mode.as_deref() != Some("Proxy"))
        .filter_map(|ingress| ingress.ip);
    let cluster_ips = spec.cluster_ips.or(spec.cluster_ip.map(|ip| vec![ip])).unwrap_or_default();
    let roles = (cluster_ips.into_iter().map(|ip| (ip, Role::ClusterIp)))
        .chain(balancers.map(|ip| (ip, Role::LoadBalancer)))
        .chain(spec.external_ips.into_iter().flatten().map(|ip| (ip, Role::ExternalIp)));
    let addresses: Vec<(IpAddr, Role)> = roles.filter_map(|(ip, role)| Some((ip.parse().ok()?, role))).collect();
    let ports = spec.ports.into_iter().flatten().filter_map(|port| {
        Some(Port {
            name: port_name(&port.name),
            protocol: port.protocol.as_deref().unwrap_or("TCP").into(),
            port: port_number(port.port)?,
            target_port: match port.target_port {
                Some(IntOrString::String(_)) => None,
                Some(IntOrString::Int(number)) => port_number(number),
                None => port_number(port.port),
            },
            node_port: port.node_port.and_then(port_number),
        })
    });
    Service {
        ports: ports.collect(),
        families: addresses
            .iter()
            .filter(|(_, role)| *role == Role::ClusterIp)
            .map(|(ip, _)| Family::of(*ip))
            .collect(),
        addresses,
        selector: spec.selector.unwrap_or_default(),
        is_external_policy_local: spec.external_traffic_policy.as_deref() == Some("Local"),
        is_internal_policy_local: spec.internal_traffic_policy.as_deref() == Some("Local"),
        source_ranges: spec
            .load_balancer_source_ranges
            .iter()
            .flatten()
            .filter_map(|range| range.trim().parse().ok())
            .collect(),
        health_check_port: spec.health_check_node_port.and_then(port_number),
    }
}

/// An object that lists endpoints of a Service.
pub trait ListsEndpoints {
    /// The Service, the object's own name, and its endpoints.
    fn into_slice(self) -> Option<(ObjectName, SmolStr, Slice)>;
}

impl ListsEndpoints for EndpointSlice {
    fn into_slice(self) -> Option<(ObjectName, SmolStr, Slice)> {
        let own = name(&self.metadata);
        let service = ObjectName {
            namespace: own.namespace,
            name: self.metadata.labels.as_ref()?.get("kubernetes.io/service-name")?.into(),
        };
        let mut slice = Slice::new();
        for port in self.ports.iter().flatten() {
            for listed in Option::<Vec<_>>::from(self.endpoints.clone()).iter().flatten() {
                let conditions = listed.conditions.clone().unwrap_or_default();
                let is_usable = conditions.ready != Some(false)
                    || conditions.serving == Some(true) && conditions.terminating == Some(true);
                // kube-proxy uses only an endpoint's first address.
                let found = listed
                    .addresses
                    .first()
                    .and_then(|ip| endpoint(ip, port.port?, is_usable, &listed.target_ref, &listed.node_name));
                slice.extend(found.map(|endpoint| (port_name(&port.name), endpoint)));
            }
        }
        slice.shrink_to_fit();
        Some((service, own.name, slice))
    }
}

impl ListsEndpoints for core::Endpoints {
    fn into_slice(self) -> Option<(ObjectName, SmolStr, Slice)> {
        let mut slice = Slice::new();
        for subset in self.subsets.iter().flatten() {
            let ready = subset.addresses.iter().flatten().map(|address| (address, true));
            for (listed, is_usable) in
                ready.chain(subset.not_ready_addresses.iter().flatten().map(|address| (address, false)))
            {
                for port in subset.ports.iter().flatten() {
                    let found = endpoint(&listed.ip, port.port, is_usable, &listed.target_ref, &listed.node_name);
                    slice.extend(found.map(|endpoint| (port_name(&port.name), endpoint)));
                }
            }
        }
        Some((name(&self.metadata), SmolStr::default(), slice))
    }
}

fn endpoint(
    ip: &str,
    port: i32,
    is_usable: bool,
    target: &Option<core::ObjectReference>,
    node: &Option<String>,
) -> Option<Endpoint> {
    let pod = target.as_ref().filter(|target| target.kind.as_deref() == Some("Pod"));
    Some(Endpoint {
        address: Address { ip: ip.parse().ok()?, port: port_number(port)? },
        is_usable,
        pod: pod.and_then(|pod| {
            Some(ObjectName { namespace: pod.namespace.as_ref()?.into(), name: pod.name.as_ref()?.into() })
        }),
        node: node.as_ref().map(Into::into),
    })
}

pub fn pod(pod: &core::Pod) -> Pod {
    let status = pod.status.clone().unwrap_or_default();
    let waiting =
        status.container_statuses.iter().flatten().find_map(|container| container.state.clone()?.waiting?.reason);
    let ports =
        pod.spec.iter().flat_map(|spec| &spec.containers).flat_map(|container| container.ports.iter().flatten());
    Pod {
        name: name(&pod.metadata),
        is_ready: status
            .conditions
            .iter()
            .flatten()
            .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        state: waiting.or(status.phase).unwrap_or_else(|| "Pending".into()),
        ports: ports
            .filter(|port| port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP"))
            .filter_map(|port| port_number(port.container_port))
            .collect(),
    }
}
