//! The Services and their endpoints, in the little memory that a diagnosis needs of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use ipnet::IpNet;
use model::{
    facts::{
        ObjectName,
        cluster::{Endpoint, OfferedPort, Pod, PortKind, PortUse, Role, ServicePort},
    },
    net::{Address, Family, Protocol},
    time::Moment,
};
use smol_str::SmolStr;

use crate::endpoints::{Endpoints, Slice};

const MAX_USES: usize = 16;
/// A SYN straight to an address that left a Service this lately was still for that Service's pod.
const JUST_LEFT: Duration = Duration::from_secs(10);
/// kube-proxy has long had time to apply an older change.
const RECENT: Duration = Duration::from_secs(300);

#[derive(Clone, Default)]
pub struct Catalog {
    pub services: BTreeMap<ObjectName, Service>,
    /// By Service. `None` if they cannot be read.
    pub endpoints: Option<BTreeMap<ObjectName, Endpoints>>,
    /// Only a file gives Pods in advance, each with its labels.
    pub pods: Vec<(Pod, BTreeMap<String, String>)>,
    pub changed_at: BTreeMap<ObjectName, Moment>,
    /// For the Services that had changed shortly before they were listed.
    pub written_at: BTreeMap<ObjectName, Moment>,
    pub deleted_at: Option<Moment>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub ports: Vec<Port>,
    pub families: Vec<Family>,
    /// Each with what it is to the Service.
    pub addresses: Vec<(IpAddr, Role)>,
    /// It has no ClusterIP, which a file may also leave out or redact.
    pub is_headless: bool,
    pub selector: BTreeMap<String, String>,
    pub is_external_policy_local: bool,
    pub is_internal_policy_local: bool,
    pub source_ranges: Vec<IpNet>,
    pub health_check_port: Option<u16>,
    /// The proxy that its label names in place of kube-proxy.
    pub proxy_name: Option<SmolStr>,
    /// For the type ExternalName, the name in DNS that it stands for.
    pub external_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: Option<SmolStr>,
    pub protocol: SmolStr,
    pub port: u16,
    /// `None` if it is given by name.
    pub target_port: Option<u16>,
    pub node_port: Option<u16>,
    /// By its number or its `appProtocol`.
    pub is_dns: bool,
}

impl Service {
    pub fn ports_of(&self, protocol: Protocol) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(move |port| port.protocol == protocol.name())
    }
}

impl Catalog {
    /// In any state.
    pub fn listed_endpoints(&self, service: &ObjectName, port: &Port) -> impl Iterator<Item = &Endpoint> {
        self.endpoints_of(service).into_iter().flat_map(|all| all.listed(port)).map(|listed| &listed.endpoint)
    }

    /// Each once, with whether kube-proxy would use it.
    pub fn endpoints(&self, name: &ObjectName, port: &Port) -> Vec<Endpoint> {
        let is_local = |service: &Service| service.is_external_policy_local || service.is_internal_policy_local;
        let has_local_policy = self.services.get(name).is_some_and(is_local);
        self.endpoints_of(name).map(|all| all.as_kube_proxy_uses(port, has_local_policy)).unwrap_or_default()
    }

    /// Those that list one of these addresses as an endpoint, in any state.
    pub fn services_with(&self, addresses: &BTreeSet<IpAddr>) -> BTreeSet<ObjectName> {
        let has_one = |(name, service): &(&ObjectName, &Service)| {
            service
                .ports
                .iter()
                .flat_map(|port| self.listed_endpoints(name, port))
                .any(|it| addresses.contains(&it.address.ip))
        };
        self.services.iter().filter(has_one).map(|(name, _)| name.clone()).collect()
    }

    fn endpoints_of(&self, service: &ObjectName) -> Option<&Endpoints> {
        self.endpoints.as_ref()?.get(service)
    }

    /// The Services that a destination may belong to, the most specific first. Of several that have it as
    /// an endpoint, the `preferred` come first.
    pub fn matches(
        &self,
        protocol: Protocol,
        destination: Address,
        preferred: &[ObjectName],
        now: Moment,
    ) -> Vec<ServicePort> {
        let mut matches = Vec::new();
        for (name, service) in &self.services {
            for port in service.ports_of(protocol) {
                let by_address =
                    service.addresses.iter().find(|(ip, _)| *ip == destination.ip && port.port == destination.port);
                let role = by_address
                    .map(|(_, role)| *role)
                    .or((port.node_port == Some(destination.port)).then_some(Role::NodePort));
                let may_be_endpoint =
                    port.target_port.is_none_or(|target| target == destination.port) || service.selector.is_empty();
                let as_endpoint =
                    || (may_be_endpoint && self.has_endpoint(name, port, destination, now)).then_some(Role::Endpoint);
                if let Some(role) = role.or_else(as_endpoint) {
                    matches.push(self.describe(name, service, port, role, destination.family(), now));
                }
            }
        }
        matches.sort_by_key(|it| (it.role, it.endpoint(destination).is_none(), !preferred.contains(&it.name)));
        matches
    }

    fn has_endpoint(&self, name: &ObjectName, port: &Port, address: Address, now: Moment) -> bool {
        let former = self.endpoints_of(name).into_iter().flat_map(|all| all.former(port, now));
        let just_left = former.filter(|(until, _)| now.since(*until) < JUST_LEFT).map(|(_, endpoint)| endpoint);
        self.listed_endpoints(name, port).chain(just_left).any(|endpoint| endpoint.address == address)
    }

    fn describe(
        &self,
        name: &ObjectName,
        service: &Service,
        port: &Port,
        role: Role,
        family: Family,
        now: Moment,
    ) -> ServicePort {
        let is_of_family = |endpoint: &Endpoint| endpoint.address.family() == family;
        let endpoints = || self.endpoints(name, port).into_iter().filter(is_of_family).collect();
        let former = self.endpoints_of(name).into_iter().flat_map(|all| all.former(port, now));
        ServicePort {
            name: name.clone(),
            port_name: port.name.clone(),
            role,
            families: service.families.clone(),
            selector: service.selector.clone(),
            is_external_policy_local: service.is_external_policy_local,
            is_internal_policy_local: service.is_internal_policy_local,
            // With no range of a family, kube-proxy lets in every client of that family.
            source_ranges: service.source_ranges.iter().copied().filter(|it| Family::of(it.addr()) == family).collect(),
            endpoints: self.endpoints.is_some().then(endpoints),
            former_endpoints: former
                .filter(|(_, it)| is_of_family(it))
                .map(|(until, it)| (until, it.clone()))
                .collect(),
            changed_at: self.changed_at.get(name).copied(),
            written_at: self.written_at.get(name).copied(),
            proxy_name: service.proxy_name.clone(),
            is_dns: port.is_dns,
        }
    }

    pub fn port_uses(&self, number: u16) -> Vec<PortUse> {
        let ports = self.services.iter().flat_map(|(name, service)| service.ports.iter().map(move |port| (name, port)));
        let uses = ports.filter_map(|(name, port)| {
            let roles = [
                (port.node_port, PortKind::NodePort),
                (Some(port.port), PortKind::Port),
                (port.target_port, PortKind::TargetPort),
            ];
            let (_, kind) = roles.into_iter().find(|(used, _)| *used == Some(number))?;
            Some(PortUse { service: name.clone(), kind, protocol: port.protocol.clone(), node_port: port.node_port })
        });
        let mut uses: Vec<_> = uses.collect();
        uses.sort_by_key(|used| used.kind != PortKind::NodePort);
        uses.truncate(MAX_USES);
        uses
    }

    /// Those of the Service that has this ClusterIP.
    pub fn ports_at(&self, ip: IpAddr) -> Vec<OfferedPort> {
        let has_address = |service: &Service| {
            [Role::ClusterIp, Role::LoadBalancer].iter().any(|role| service.addresses.contains(&(ip, *role)))
        };
        let services = self.services.iter().filter(|(_, service)| has_address(service));
        let offered = |name: &ObjectName, port: &Port| OfferedPort {
            is_load_balancer: !self.services[name].addresses.contains(&(ip, Role::ClusterIp)),
            service: name.clone(),
            protocol: port.protocol.clone(),
            port: port.port,
            is_node_port: false,
        };
        services.flat_map(|(name, service)| service.ports.iter().map(move |port| offered(name, port))).collect()
    }

    /// `None` if the catalog has no Pods to look among.
    pub fn selected_pods(&self, name: &ObjectName) -> Option<Vec<Pod>> {
        let selector = &self.services.get(name).filter(|_| !self.pods.is_empty())?.selector;
        let is_selected = |(pod, labels): &&(Pod, BTreeMap<String, String>)| {
            pod.name.namespace == name.namespace && selector.iter().all(|(key, value)| labels.get(key) == Some(value))
        };
        Some(self.pods.iter().filter(is_selected).map(|(pod, _)| pod.clone()).collect())
    }

    /// Sets a Service, or with `None` removes it. `now` is `None` while the catalog is first filled.
    pub fn set_service(&mut self, name: ObjectName, service: Option<Service>, now: Option<Moment>) {
        let before = match service {
            Some(service) => self.services.insert(name.clone(), service),
            None => self.services.remove(&name),
        };
        let after = self.services.get(&name);
        if before.as_ref() == after {
            return;
        }
        if before.is_some() {
            self.deleted_at = now.or(self.deleted_at);
        }
        if let Some(all) = self.endpoints.as_mut().filter(|_| after.is_none())
            && all.get(&name).is_some_and(|endpoints| !endpoints.has_slices())
        {
            all.remove(&name);
        }
        self.note_change(name, now);
    }

    /// Sets one of a Service's slices, or with `None` removes it.
    pub fn set_slice(&mut self, service: ObjectName, name: SmolStr, slice: Option<Slice>, now: Option<Moment>) {
        let all = self.endpoints.get_or_insert_default();
        let endpoints = all.entry(service.clone()).or_default();
        let is_changed = endpoints.set(name, slice, now);
        if !endpoints.has_slices() && !self.services.contains_key(&service) {
            all.remove(&service);
        }
        if is_changed {
            self.note_change(service, now);
        }
    }

    /// Takes the date of a Service, or of one of its slices, from the listing.
    pub fn note_written(&mut self, name: &ObjectName, written_at: Option<Moment>, now: Moment) {
        if let Some(written_at) = written_at.filter(|written_at| now.since(*written_at) < RECENT) {
            let latest = self.written_at.entry(name.clone()).or_default();
            *latest = written_at.max(*latest);
        }
    }

    fn note_change(&mut self, name: ObjectName, now: Option<Moment>) {
        match now.filter(|_| self.services.contains_key(&name)) {
            Some(now) => self.changed_at.insert(name, now),
            None => self.changed_at.remove(&name),
        };
    }
}
