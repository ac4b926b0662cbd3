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
    time::{Clock, Moment},
};
use smol_str::SmolStr;

use super::{
    catalog::{Port, Service},
    endpoints::{Listed, Slice},
};

const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";

pub fn name(metadata: &ObjectMeta) -> ObjectName {
    ObjectName {
        namespace: metadata.namespace.as_deref().unwrap_or("default").into(),
        name: metadata.name.as_deref().unwrap_or_default().into(),
    }
}

/// The latest moment at which the object can have been written. Its dates are cut to whole seconds.
pub fn written_at(metadata: &ObjectMeta, clock: Clock) -> Option<Moment> {
    let updates = metadata.managed_fields.iter().flatten().filter_map(|entry| entry.time.as_ref());
    let last = updates.chain(&metadata.creation_timestamp).map(|time| time.0.as_second()).max()?;
    Some(clock.moment_of(jiff::Timestamp::from_second(last + 1).ok()?))
}

fn protocol(name: &Option<String>) -> SmolStr {
    name.as_deref().unwrap_or("TCP").into()
}

fn port_name(name: &Option<String>) -> Option<SmolStr> {
    name.as_deref().filter(|name| !name.is_empty()).map(Into::into)
}

fn port_number(number: i32) -> Option<u16> {
    number.try_into().ok().filter(|number| *number != 0)
}

pub fn service(service: core::Service) -> Service {
    let spec = service.spec.unwrap_or_default();
    let external_name = spec.external_name.filter(|_| spec.type_.as_deref() == Some("ExternalName"));
    let ingress = service.status.and_then(|status| status.load_balancer?.ingress).unwrap_or_default();
    // kube-proxy writes no rule for a load balancer that proxies connections itself.
    let balancers = ingress
        .into_iter()
        .filter(|ingress| ingress.ip_mode.as_deref() != Some("Proxy"))
        .filter_map(|ingress| ingress.ip);
    let cluster_ips = spec.cluster_ips.or(spec.cluster_ip.map(|ip| vec![ip])).unwrap_or_default();
    let is_headless = external_name.is_some() || cluster_ips.iter().any(|ip| ip == "None");
    let with_role = |role| move |ip: String| Some((ip.parse::<IpAddr>().ok()?.to_canonical(), role));
    let mut addresses: Vec<_> = cluster_ips.into_iter().filter_map(with_role(Role::ClusterIp)).collect();
    let families: Vec<_> = addresses.iter().map(|(ip, _)| Family::of(*ip)).collect();
    let external = spec.external_ips.into_iter().flatten().filter_map(with_role(Role::ExternalIp));
    // kube-proxy serves a family only if the Service has a ClusterIP in it. A hand-written file may have none at all.
    let is_served =
        |(ip, _): &(IpAddr, Role)| families.contains(&Family::of(*ip)) || families.is_empty() && !is_headless;
    addresses.extend(balancers.filter_map(with_role(Role::LoadBalancer)).chain(external).filter(is_served));
    let ports = spec.ports.into_iter().flatten().filter_map(|port| {
        let is_dns = port.port == i32::from(model::dns::PORT)
            || port.target_port == Some(IntOrString::Int(model::dns::PORT.into()))
            || port.app_protocol.is_some_and(|name| ["dns", "domain"].contains(&name.to_lowercase().as_str()));
        Some(Port {
            is_dns: is_dns && port.protocol.as_deref() == Some("UDP"),
            name: port_name(&port.name),
            protocol: protocol(&port.protocol),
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
        families,
        addresses,
        is_headless,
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
        proxy_name: service.metadata.labels.and_then(|labels| labels.get(PROXY_NAME).map(Into::into)),
        external_name,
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
            for listed in &self.endpoints {
                let conditions = listed.conditions.clone().unwrap_or_default();
                let is_ready = conditions.ready != Some(false);
                let is_usable = is_ready || conditions.serving != Some(false) && conditions.terminating == Some(true);
                // kube-proxy uses only an endpoint's first address.
                let found = listed
                    .addresses
                    .first()
                    .and_then(|ip| endpoint(ip, port.port?, is_usable, &listed.target_ref, &listed.node_name));
                let (port_name, protocol) = (port_name(&port.name), protocol(&port.protocol));
                let is_terminating = conditions.terminating == Some(true);
                let found = found.map(|endpoint| Endpoint { is_terminating, ..endpoint });
                slice.extend(found.map(|endpoint| Listed { port_name, protocol, is_ready, endpoint }));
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
                    let (port_name, protocol) = (port_name(&port.name), protocol(&port.protocol));
                    slice.extend(found.map(|endpoint| Listed { port_name, protocol, is_ready: is_usable, endpoint }));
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
        is_terminating: false,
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
    let containers =
        pod.spec.iter().flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()));
    let ports = containers.clone().flat_map(|container| container.ports.iter().flatten());
    let has_own_addresses = pod.spec.as_ref().is_some_and(|spec| spec.host_network != Some(true))
        && !matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
    let addresses = status.pod_ips.iter().flatten().filter(|_| has_own_addresses).flat_map(|it| it.ip.parse());
    Pod {
        name: name(&pod.metadata),
        addresses: addresses.collect(),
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
        probed_ports: containers.flat_map(probed_ports).collect(),
        is_terminating: pod.metadata.deletion_timestamp.is_some(),
    }
}

fn probed_ports(container: &core::Container) -> impl Iterator<Item = u16> {
    let number = |port: &IntOrString| match port {
        IntOrString::Int(number) => Some(*number),
        IntOrString::String(name) => {
            container.ports.iter().flatten().find(|it| it.name.as_ref() == Some(name)).map(|it| it.container_port)
        }
    };
    let probes = [&container.startup_probe, &container.readiness_probe, &container.liveness_probe];
    probes.into_iter().flatten().filter_map(move |probe| {
        let port = probe.tcp_socket.as_ref().map(|it| &it.port).or(probe.http_get.as_ref().map(|it| &it.port));
        port_number(port.and_then(number).or(probe.grpc.as_ref().map(|it| it.port))?)
    })
}
