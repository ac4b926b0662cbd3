//! The Services and their endpoints, in the little memory that a diagnosis needs of them.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use model::{
    facts::{
        ObjectName,
        cluster::{Endpoint, Pod, PortKind, PortUse, Role, ServicePort},
    },
    net::{Address, Family},
    time::Moment,
};
use smol_str::SmolStr;

const MAX_USES: usize = 16;

#[derive(Clone, Default)]
pub struct Catalog {
    pub services: BTreeMap<ObjectName, Service>,
    /// By Service, then by slice. `None` if endpoints cannot be read.
    pub slices: Option<BTreeMap<ObjectName, BTreeMap<SmolStr, Slice>>>,
    /// Only a file gives Pods in advance, each with its labels.
    pub pods: Vec<(Pod, BTreeMap<String, String>)>,
    pub changed_at: BTreeMap<ObjectName, Moment>,
    pub deleted_at: Option<Moment>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub ports: Vec<Port>,
    pub families: Vec<Family>,
    /// Each with what it is to the Service.
    pub addresses: Vec<(IpAddr, Role)>,
    pub selector: BTreeMap<String, String>,
    pub is_external_policy_local: bool,
    pub is_internal_policy_local: bool,
    pub source_ranges: Vec<IpNet>,
    pub health_check_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: Option<SmolStr>,
    pub protocol: SmolStr,
    pub port: u16,
    /// `None` if it is given by name.
    pub target_port: Option<u16>,
    pub node_port: Option<u16>,
}

/// The endpoints of one EndpointSlice, by the name of their port.
pub type Slice = Vec<(Option<SmolStr>, Endpoint)>;

impl Service {
    pub fn tcp_ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(|port| port.protocol == "TCP")
    }
}

impl Catalog {
    pub fn endpoints(&self, service: &ObjectName, port: &Port) -> impl Iterator<Item = &Endpoint> {
        let slices = self.slices.iter().filter_map(|slices| slices.get(service)).flat_map(BTreeMap::values);
        slices.flatten().filter(|(name, _)| *name == port.name).map(|(_, endpoint)| endpoint)
    }

    /// The Services that a destination may belong to, the most specific first.
    pub fn matches(&self, destination: Address) -> Vec<ServicePort> {
        let mut matches = Vec::new();
        for (name, service) in &self.services {
            for port in service.tcp_ports() {
                let by_address =
                    service.addresses.iter().find(|(ip, _)| *ip == destination.ip && port.port == destination.port);
                let role = by_address
                    .map(|(_, role)| *role)
                    .or((port.node_port == Some(destination.port)).then_some(Role::NodePort));
                let may_be_endpoint =
                    port.target_port.is_none_or(|target| target == destination.port) || service.selector.is_empty();
                let as_endpoint = || {
                    (may_be_endpoint && self.endpoints(name, port).any(|endpoint| endpoint.address == destination))
                        .then_some(Role::Endpoint)
                };
                if let Some(role) = role.or_else(as_endpoint) {
                    matches.push(self.describe(name, service, port, role, destination.family()));
                }
            }
        }
        matches.sort_by_key(|found| found.role);
        matches
    }

    fn describe(&self, name: &ObjectName, service: &Service, port: &Port, role: Role, family: Family) -> ServicePort {
        let endpoints =
            || self.endpoints(name, port).filter(|endpoint| endpoint.address.family() == family).cloned().collect();
        ServicePort {
            name: name.clone(),
            port_name: port.name.clone(),
            role,
            families: service.families.clone(),
            selector: service.selector.clone(),
            is_external_policy_local: service.is_external_policy_local,
            is_internal_policy_local: service.is_internal_policy_local,
            source_ranges: service.source_ranges.clone(),
            endpoints: self.slices.is_some().then(endpoints),
            changed_at: self.changed_at.get(name).copied(),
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
        self.note_change(name, now);
    }

    /// Sets one of a Service's slices, or with `None` removes it.
    pub fn set_slice(&mut self, service: ObjectName, name: SmolStr, slice: Option<Slice>, now: Option<Moment>) {
        let all = self.slices.get_or_insert_default();
        let slices = all.entry(service.clone()).or_default();
        let before = match slice {
            Some(slice) => slices.insert(name.clone(), slice),
            None => slices.remove(&name),
        };
        let is_changed = before.as_ref() != slices.get(&name);
        if slices.is_empty() {
            all.remove(&service);
        }
        if is_changed {
            self.note_change(service, now);
        }
    }

    fn note_change(&mut self, name: ObjectName, now: Option<Moment>) {
        match now.filter(|_| self.services.contains_key(&name)) {
            Some(now) => self.changed_at.insert(name, now),
            None => self.changed_at.remove(&name),
        };
    }
}
