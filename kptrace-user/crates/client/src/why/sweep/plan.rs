//! Decides which pods connect to what. It is pure.
//!
//! Each node has a few sources, and each source a few targets: two ClusterIPs, and pods on the next two nodes of a ring.
//! In UDP the targets are the cluster's DNS and its pods.
//! So the work grows linearly with the nodes. A connection that a NetworkPolicy would deny is not planned.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use kubernetes::{Catalog, Port, pods::Pod, policy::Policies};
use model::{
    check::Endpoint,
    facts::{
        ObjectName,
        cluster::{self, Role},
    },
    net::{Address, Protocol},
    report::Service,
    text,
};
use smol_str::SmolStr;

use crate::why::{goal, policies::connection, round::Plan, source::Source};

/// Two of each, so that one bad pod is not taken for its node.
const SOURCES: usize = 2;
const SERVICES: usize = 2;
const NEXT_NODES: usize = 2;
const PODS_A_NODE: usize = 2;
/// So many are looked at before the search for one that the policies allow is given up.
const CANDIDATES: usize = 32;
/// Each node that has one of a Service's endpoints must look for it.
const MAX_ENDPOINTS: usize = 8;
const MAX_DNS_ENDPOINTS: usize = 64;

pub struct Node {
    pub name: SmolStr,
    pub addresses: Vec<IpAddr>,
    pub has_agent: bool,
}

#[derive(Default)]
pub struct Sweep {
    pub plans: Vec<Plan>,
    /// What each node must look for.
    pub selection: HashMap<SmolStr, BTreeSet<Address>>,
    pub limits: Vec<String>,
}

/// An address to connect to, and the endpoints that may then get the connection.
struct Way {
    service: Service,
    address: Address,
    endpoints: Vec<Endpoint>,
}

struct Cluster<'a> {
    protocol: Protocol,
    pods: HashMap<&'a ObjectName, &'a Pod>,
    policies: &'a Policies,
    cluster_ips: Vec<Way>,
    /// The nodes whose pods serve something, in the ring's order.
    servers: Vec<(SmolStr, Vec<Way>)>,
}

pub fn plan(protocol: Protocol, nodes: &[Node], pods: &[Pod], catalog: &Catalog, policies: &Policies) -> Sweep {
    let (cluster, mut sweep) = (Cluster::new(protocol, pods, catalog, policies), Sweep::default());
    let mut clients = HashMap::<_, Vec<_>>::new();
    for pod in pods.iter().filter(|pod| pod.own_address().is_some() && pod.state == "Running" && !pod.is_terminating) {
        clients.entry(pod.node.as_ref()).or_default().push(pod);
    }
    let owners: HashMap<_, _> =
        nodes.iter().flat_map(|node| node.addresses.iter().map(|ip| (*ip, &node.name))).collect();
    let (mut without_pod, mut without_peer) = (Vec::new(), Vec::new());
    for (place, node) in nodes.iter().enumerate().filter(|(_, node)| node.has_agent) {
        let mut own = clients.remove(&Some(&node.name)).unwrap_or_default();
        // A second container may be a sidecar that takes every connection.
        own.sort_by_key(|pod| pod.containers);
        let sources = own.into_iter().take(CANDIDATES).filter_map(|pod| Source::of_pod(pod.clone()));
        let mut chosen: Vec<_> = sources.map(|source| (cluster.ways(&source, place), Arc::new(source))).collect();
        chosen.retain(|(ways, _)| !ways.is_empty());
        chosen.sort_by_key(|(ways, source)| {
            (source.pod.as_ref().map(|pod| pod.containers), std::cmp::Reverse(ways.len()))
        });
        chosen.truncate(SOURCES);
        if chosen.is_empty() {
            without_pod.push(&node.name);
            let source = Source { node: node.name.clone(), pod: None, addresses: node.addresses.clone() };
            chosen.push((cluster.ways(&source, place), Arc::new(source)));
        }
        if nodes.len() > 1 && chosen.iter().flat_map(|(ways, _)| ways).all(|way| way.endpoint().is_none()) {
            without_peer.push(&node.name);
        }
        for (way, source) in chosen.iter().flat_map(|(ways, source)| ways.iter().map(move |way| (way, source))) {
            sweep.selection.entry(node.name.clone()).or_default().insert(way.address);
            for endpoint in &way.endpoints {
                for node in
                    endpoint.node().or(owners.get(&endpoint.address.ip).copied()).into_iter().chain([&node.name])
                {
                    sweep.selection.entry(node.clone()).or_default().insert(endpoint.address);
                }
            }
            let (service, endpoint) = (Some(way.service.clone()), way.endpoint().cloned());
            sweep.plans.push(Plan { protocol, source: source.clone(), destination: way.address, service, endpoint });
        }
    }
    let limit = |words: &str, nodes: Vec<_>| (!nodes.is_empty()).then(|| format!("{words} {}", text::list(nodes)));
    sweep.limits.extend(limit("for lack of a pod that may connect, the node itself did on", without_pod));
    sweep.limits.extend(limit("no pod of another node could be tried from", without_peer));
    sweep
}

/// Every endpoint that kube-proxy should use.
pub fn ready(catalog: &Catalog) -> HashSet<Address> {
    let ports = catalog.services.iter().flat_map(|(name, service)| service.ports.iter().map(move |port| (name, port)));
    ports
        .flat_map(|(name, port)| catalog.endpoints(name, port))
        .filter(|it| it.is_usable)
        .map(|it| it.address)
        .collect()
}

impl Way {
    /// Set if it leads straight to one.
    fn endpoint(&self) -> Option<&Endpoint> {
        self.endpoints.first().filter(|endpoint| endpoint.address == self.address)
    }
}

impl<'a> Cluster<'a> {
    fn new(protocol: Protocol, pods: &'a [Pod], catalog: &Catalog, policies: &'a Policies) -> Self {
        let pods: HashMap<_, _> = pods.iter().map(|pod| (&pod.name, pod)).collect();
        let (mut cluster_ips, mut servers, mut seen) = (Vec::new(), BTreeMap::<_, Vec<_>>::new(), HashSet::new());
        // Other DNS servers are not there for the pods to ask.
        let can_be_tried = |name: &ObjectName, port: &Port| {
            protocol == Protocol::Tcp || port.is_dns && name.namespace == "kube-system"
        };
        let ports = catalog
            .services
            .iter()
            .filter_map(|(name, it)| Some((name, it, it.ports_of(protocol).find(|port| can_be_tried(name, port))?)));
        for (name, spec, port) in ports {
            let service = Service { name: name.clone(), port_name: port.name.clone(), source: cluster::Source::Api };
            let listed = catalog.endpoints(name, port);
            let ready: Vec<_> =
                listed.iter().filter(|it| it.is_usable && !it.is_terminating).map(goal::endpoint).collect();
            // A Service may publish pods that are not ready.
            let is_sound = |endpoint: &Endpoint| {
                endpoint.pod.as_ref().is_none_or(|pod| pods.get(&pod.name).is_some_and(|it| it.is_ready))
            };
            let has_own_network = |endpoint: &Endpoint| pods.get(&endpoint.pod.as_ref()?.name)?.own_address();
            for endpoint in
                ready.iter().filter(|it| is_sound(it) && has_own_network(it).is_some() && seen.insert(it.address.ip))
            {
                let way =
                    Way { service: service.clone(), address: endpoint.address, endpoints: vec![endpoint.clone()] };
                endpoint
                    .node()
                    .into_iter()
                    .zip([way])
                    .for_each(|(node, way)| servers.entry(node.clone()).or_default().push(way));
            }
            let is_inside = ready.iter().all(|it| it.pod.is_some()) || name.to_string() == "default/kubernetes";
            let is_plain =
                spec.proxy_name.is_none() && !spec.is_internal_policy_local && is_inside && ready.iter().all(is_sound);
            for (ip, _) in spec.addresses.iter().filter(|(_, role)| *role == Role::ClusterIp && is_plain) {
                let address = Address { ip: *ip, port: port.port };
                let endpoints: Vec<_> =
                    ready.iter().filter(|it| it.address.family() == address.family()).cloned().collect();
                // DNS without an endpoint is a fault of the whole cluster.
                if (1..=MAX_ENDPOINTS).contains(&endpoints.len())
                    || protocol == Protocol::Udp && endpoints.len() <= MAX_DNS_ENDPOINTS
                {
                    cluster_ips.push(Way { service: service.clone(), address, endpoints });
                }
            }
        }
        // What lies outside the pods' network is no measure of it, so the API server stands in only for lack of another.
        let has_pods = |way: &Way| way.endpoints.iter().all(|it| it.pod.is_some());
        if cluster_ips.iter().any(has_pods) {
            cluster_ips.retain(has_pods);
        }
        Self { protocol, pods, policies, cluster_ips, servers: Vec::from_iter(servers) }
    }

    /// `place` is that of its node, by which the sources spread over the Services.
    fn ways(&self, source: &Source, place: usize) -> Vec<&Way> {
        let is_open = |way: &&Way| {
            way.endpoints.iter().all(|endpoint| {
                let pod = endpoint.pod.as_ref().and_then(|pod| self.pods.get(&pod.name).copied());
                connection(source, self.protocol, endpoint.address, pod)
                    .is_some_and(|connection| self.policies.allow(&connection))
            })
        };
        let cluster_ips = from(&self.cluster_ips, place * SERVICES).take(CANDIDATES).filter(is_open).take(SERVICES);
        let next = self.servers.partition_point(|(node, _)| *node <= source.node);
        let others = from(&self.servers, next).filter(|(node, _)| *node != source.node).take(2 * NEXT_NODES);
        let on_others =
            others.map(|(_, ways)| Vec::from_iter(ways.iter().take(CANDIDATES).filter(is_open).take(PODS_A_NODE)));
        cluster_ips.chain(on_others.filter(|ways| !ways.is_empty()).take(NEXT_NODES).flatten()).collect()
    }
}

/// Each once, round the ring.
fn from<T>(ring: &[T], start: usize) -> impl Iterator<Item = &T> {
    let (before, after) = ring.split_at(start % ring.len().max(1));
    after.iter().chain(before)
}
