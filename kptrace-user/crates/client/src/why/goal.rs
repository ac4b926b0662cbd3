//! Turns a target into the addresses to try, and the nodes on their way.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use anyhow::{Context, Result, bail};
use kubernetes::{Catalog, Port, Server, pods};
use model::{
    check::Endpoint,
    facts::{
        ObjectName,
        cluster::{self, Role},
    },
    net::{Address, Protocol},
    report::{Pod, Service},
    text,
};
use remote::Agents;
use smol_str::SmolStr;

use super::Target;
use crate::check::endpoints::{Bounds, sample};

const BOUNDS: Bounds = Bounds { of_port: 256, own: 256, others: 256 };
/// Of a name's addresses that no Service has, so many are looked for among the pods.
const MAX_STRANGERS: usize = 8;

/// A target that has been found in the cluster, or that only a source can resolve.
pub struct Aim {
    /// "Service shop/db:5432".
    pub name: String,
    /// Names or addresses.
    pub hosts: Vec<String>,
    pub port: u16,
    /// UDP for the source's DNS servers.
    pub protocol: Protocol,
    pub goal: Option<Goal>,
}

#[derive(Clone, Default)]
pub struct Goal {
    pub service: Option<Service>,
    /// Those that a client asks for, unless they are endpoints.
    pub addresses: Vec<Address>,
    /// Those that are tried.
    pub endpoints: Vec<Endpoint>,
    /// All that kube-proxy should use.
    pub ready: BTreeSet<Address>,
    /// Those that have one of the `addresses`.
    pub entry_nodes: Vec<SmolStr>,
    /// Whether a client is sent only to its own node's endpoints.
    pub is_policy_local: bool,
    pub limits: Vec<String>,
}

impl Aim {
    /// `here` is a source's node.
    pub async fn find(agents: &Agents, target: &Target, namespace: &SmolStr, here: &str) -> Result<Self> {
        let server = &agents.server;
        match target {
            Target::Host(host, port) => {
                let name = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
                Ok(Self { name, hosts: vec![host.clone()], port: *port, protocol: Protocol::Tcp, goal: None })
            }
            Target::Dns => Ok(Self::dns()),
            Target::Pod(name, port) => Self::of_pod(server, &name.in_namespace(namespace), port.as_deref()).await,
            Target::Service(name, port) => {
                let name = name.in_namespace(namespace);
                let catalog = server.catalog(Some(&name.namespace)).await?;
                match catalog.services.contains_key(&name) {
                    true => Self::of_service(agents, &catalog, &name, port.as_deref(), here),
                    false => Err(server.missing_service(&name).await),
                }
            }
        }
    }

    pub fn dns() -> Self {
        Self { name: "its DNS".into(), hosts: Vec::new(), port: model::dns::PORT, protocol: Protocol::Udp, goal: None }
    }

    async fn of_pod(server: &Server, name: &ObjectName, wanted: Option<&str>) -> Result<Self> {
        let pod = server.pod(name).await?;
        let declared = pod.ports.iter().map(|(name, number)| (name.as_deref(), *number));
        let port = match wanted.and_then(|port| port.parse().ok()) {
            Some(number) => number,
            None => choose_port(&format!("pod/{}", name.name), declared.collect(), wanted)?,
        };
        if pod.addresses.is_empty() {
            bail!("pod {name} has no address to connect to; it is {}", pod.state);
        }
        let endpoint = |&ip| Endpoint { address: Address { ip, port }, pod: Some(pod.for_report()), is_stale: false };
        let goal = Goal { endpoints: pod.addresses.iter().map(endpoint).collect(), ..Goal::default() };
        Ok(Self {
            name: format!("pod {name} on port {port}"),
            hosts: Vec::new(),
            port,
            protocol: Protocol::Tcp,
            goal: Some(goal),
        })
    }

    fn of_service(
        agents: &Agents,
        catalog: &Catalog,
        name: &ObjectName,
        wanted: Option<&str>,
        here: &str,
    ) -> Result<Self> {
        let service = &catalog.services[name];
        let offered = service.ports_of(Protocol::Tcp).map(|port| (port.name.as_deref(), port.port));
        // A client may ask for a port that the Service lacks, and the trace then says so.
        let number = match wanted.and_then(|port| port.parse().ok()) {
            Some(number) if !service.is_headless || service.external_name.is_some() => number,
            _ => choose_port(&format!("svc/{}", name.name), offered.collect(), wanted)?,
        };
        let title = format!("Service {name} on port {number}");
        if let Some(host) = &service.external_name {
            return Ok(Self {
                name: title,
                hosts: vec![host.clone()],
                port: number,
                protocol: Protocol::Tcp,
                goal: None,
            });
        }
        let cluster_ips = service.addresses.iter().filter(|(_, role)| *role == Role::ClusterIp).map(|(ip, _)| *ip);
        let port = service.ports_of(Protocol::Tcp).find(|port| port.port == number);
        let mut goal = port.map(|port| Goal::behind(agents, catalog, name, port, here)).unwrap_or_default();
        goal.service.get_or_insert(Service { name: name.clone(), port_name: None, source: cluster::Source::Api });
        goal.addresses = cluster_ips.clone().map(|ip| Address { ip, port: number }).collect();
        goal.is_policy_local = service.is_internal_policy_local && !service.is_headless;
        Ok(Self {
            name: title,
            hosts: cluster_ips.map(|ip| ip.to_string()).collect(),
            port: number,
            protocol: Protocol::Tcp,
            goal: Some(goal),
        })
    }
}

fn choose_port(object: &str, offered: Vec<(Option<&str>, u16)>, wanted: Option<&str>) -> Result<u16> {
    let words =
        |(name, number): &(Option<&str>, u16)| name.map_or(number.to_string(), |name| format!("{number} ({name})"));
    let all = text::list(offered.iter().map(words));
    match (wanted, &offered[..]) {
        (None, [(_, only)]) => Ok(*only),
        (None, []) => bail!("{object} declares no TCP port. Name one, as in {object}:8080"),
        (None, [(_, first), ..]) => bail!("{object} has the TCP ports {all}. Name one, as in {object}:{first}"),
        (Some(wanted), _) => {
            let found = offered.iter().find(|(name, number)| *name == Some(wanted) || number.to_string() == wanted);
            found.map(|(_, number)| *number).with_context(|| format!("{object} has no TCP port {wanted}; it has {all}"))
        }
    }
}

impl Goal {
    /// The endpoints of one port of a Service.
    pub fn behind(agents: &Agents, catalog: &Catalog, name: &ObjectName, port: &Port, here: &str) -> Self {
        let (ready, unready): (Vec<_>, Vec<_>) = catalog.endpoints(name, port).into_iter().partition(|it| it.is_usable);
        let chosen = sample(vec![ready.iter().map(endpoint).collect()], here, BOUNDS).remove(0).endpoints;
        let untried = ready.len() - chosen.len();
        let limits = [
            (untried > 0)
                .then(|| format!("{untried} of {} endpoints went untried; each run takes others", ready.len())),
            (!unready.is_empty())
                .then(|| format!("not ready, and so not tried: {}", text::list(unready.iter().map(endpoint)))),
        ];
        // The API server's own endpoints are nodes, and no pods.
        let without_pod = chosen.iter().filter(|it| it.pod.is_none());
        Self {
            service: Some(Service { name: name.clone(), port_name: port.name.clone(), source: cluster::Source::Api }),
            entry_nodes: without_pod.filter_map(|it| agents.node_at(it.address.ip).cloned()).collect(),
            endpoints: chosen,
            ready: ready.iter().map(|it| it.address).collect(),
            limits: limits.into_iter().flatten().collect(),
            ..Self::default()
        }
    }

    /// What the addresses of a name belong to.
    pub async fn at(
        agents: &Agents,
        catalog: &Catalog,
        ips: &[IpAddr],
        &Aim { protocol, port, .. }: &Aim,
        here: &str,
    ) -> Self {
        let (mut goal, mut strangers) = (Self::default(), 0);
        for address in ips.iter().take(BOUNDS.of_port).map(|&ip| Address { ip, port }) {
            let node = agents.node_at(address.ip);
            let mut matches = catalog.matches(protocol, address, &[], host::now()).into_iter();
            let found = matches.find(|it| it.role != Role::NodePort || node.is_some());
            match found {
                Some(found) if found.role == Role::Endpoint => {
                    let known = found.endpoint(address).map(endpoint);
                    goal.endpoints.push(known.unwrap_or(Endpoint { address, pod: None, is_stale: false }));
                }
                Some(found) if goal.service.is_none() => {
                    let mut ports = catalog.services[&found.name].ports_of(protocol);
                    let Some(port) = ports.find(|it| it.name == found.port_name) else { continue };
                    let behind = Self::behind(agents, catalog, &found.name, port, here);
                    let is_policy_local = found.role == Role::ClusterIp && found.is_internal_policy_local;
                    goal = Self { addresses: [goal.addresses, vec![address]].concat(), is_policy_local, ..behind };
                }
                None if node.is_none() && strangers < MAX_STRANGERS => {
                    strangers += 1;
                    match pods::at(&agents.server.client, address.ip).await {
                        Some(pod) => {
                            goal.endpoints.push(Endpoint { address, pod: Some(pod.for_report()), is_stale: false })
                        }
                        None => goal.addresses.push(address),
                    }
                }
                _ => goal.addresses.push(address),
            }
            goal.entry_nodes.extend(node.cloned());
        }
        goal
    }

    /// Adds what each node on the way from `source` must look for.
    pub fn add_to(&self, selection: &mut HashMap<SmolStr, BTreeSet<Address>>, source: &SmolStr) {
        let all = || self.addresses.iter().copied().chain(self.endpoints.iter().map(|it| it.address));
        for node in self.entry_nodes.iter().chain([source]) {
            selection.entry(node.clone()).or_default().extend(all());
        }
        for (node, endpoint) in self.endpoints.iter().filter_map(|it| Some((it.node()?, it))) {
            if !self.is_policy_local {
                selection.entry(node.clone()).or_default().insert(endpoint.address);
            }
        }
    }
}

pub fn endpoint(listed: &cluster::Endpoint) -> Endpoint {
    let pod = listed.pod.clone().map(|name| Pod { name, node: listed.node.clone() });
    Endpoint { address: listed.address, pod, is_stale: false }
}
