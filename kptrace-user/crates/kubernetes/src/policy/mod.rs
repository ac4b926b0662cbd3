//! What the NetworkPolicies say of one connection, and what each lacks to allow it.

#[cfg(test)]
mod tests;
mod words;

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use ipnet::IpNet;
use k8s_openapi::{
    api::{
        core::v1::Namespace,
        networking::v1::{NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec},
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::{
    Api, Client,
    api::ListParams,
    core::{Selector, SelectorExt},
};
use model::facts::ObjectName;
use model::net::Protocol;
use smol_str::SmolStr;

use crate::{
    api, convert,
    pods::{Labels, Pod},
};

pub struct Policies {
    by_namespace: BTreeMap<SmolStr, Vec<(ObjectName, NetworkPolicySpec)>>,
    /// `None` if they could not be read.
    namespaces: Option<BTreeMap<SmolStr, Labels>>,
}

/// One end of a connection.
#[derive(Clone, Copy)]
pub struct Party<'a> {
    pub ip: IpAddr,
    pub pod: Option<&'a Pod>,
}

#[derive(Clone, Copy)]
pub struct Connection<'a> {
    pub client: Party<'a>,
    pub server: Party<'a>,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Direction {
    Egress,
    Ingress,
}

/// From the worst for a connection to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    No,
    /// It depends on labels that could not be read.
    Unknown,
    Yes,
}

struct Rule<'a> {
    peers: &'a [NetworkPolicyPeer],
    ports: &'a [NetworkPolicyPort],
}

/// A policy that selects one end.
struct Selecting<'a> {
    name: &'a ObjectName,
    /// Each with whether it has the other end, and the port.
    rules: Vec<(Rule<'a>, Fit, bool)>,
}

impl Selecting<'_> {
    fn fit(&self) -> Fit {
        self.rules.iter().filter(|(.., has_port)| *has_port).map(|(_, fit, _)| *fit).max().unwrap_or(Fit::No)
    }
}

impl Party<'_> {
    /// Policies do not see a pod that uses its node's network.
    fn selectable(&self) -> Option<&Pod> {
        self.pod.filter(|pod| !pod.is_host_network)
    }
}

impl Connection<'_> {
    /// The end that such a policy selects, and the other.
    fn ends(&self, direction: Direction) -> (&Party<'_>, &Party<'_>) {
        match direction {
            Direction::Egress => (&self.client, &self.server),
            Direction::Ingress => (&self.server, &self.client),
        }
    }

    fn is_port(&self, port: &NetworkPolicyPort) -> bool {
        let is_named =
            |name| self.server.pod.is_some_and(|pod| pod.ports_of(self.protocol).contains(&(Some(name), self.port)));
        port.protocol.as_deref().unwrap_or("TCP") == self.protocol.name()
            && match &port.port {
                Some(IntOrString::Int(first)) => (*first..=port.end_port.unwrap_or(*first)).contains(&self.port.into()),
                Some(IntOrString::String(name)) => is_named(name.clone()),
                None => true,
            }
    }
}

impl Policies {
    /// Those of some namespaces, or of all.
    pub async fn read(client: &Client, namespaces: Option<&[SmolStr]>) -> Result<Self> {
        let apis = match namespaces {
            Some(names) => names.iter().map(|name| Api::namespaced(client.clone(), name)).collect(),
            None => vec![Api::all(client.clone())],
        };
        let mut policies = Vec::new();
        for api in apis {
            policies.extend(api::list(api, ListParams::default(), Some).await?);
        }
        let labels = |it: Namespace| Some((it.metadata.name?.into(), it.metadata.labels.unwrap_or_default()));
        let namespaces = match policies.is_empty() {
            true => None,
            false => api::list(Api::all(client.clone()), ListParams::default(), labels).await.ok(),
        };
        Ok(Self::new(policies, namespaces.map(BTreeMap::from_iter)))
    }

    pub fn new(policies: Vec<NetworkPolicy>, namespaces: Option<BTreeMap<SmolStr, Labels>>) -> Self {
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for policy in policies {
            let name = convert::name(&policy.metadata);
            by_namespace.entry(name.namespace.clone()).or_default().push((name, policy.spec.unwrap_or_default()));
        }
        Self { by_namespace, namespaces }
    }

    pub fn allow(&self, connection: &Connection) -> bool {
        [Direction::Egress, Direction::Ingress].into_iter().all(|it| self.fit(connection, it) == Fit::Yes)
    }

    pub fn deny(&self, connection: &Connection) -> bool {
        [Direction::Egress, Direction::Ingress].into_iter().any(|it| self.fit(connection, it) == Fit::No)
    }

    /// Whether the client's own policies do.
    pub fn deny_egress(&self, connection: &Connection) -> bool {
        self.fit(connection, Direction::Egress) == Fit::No
    }

    /// A pod that no policy selects is open. Otherwise one rule of any of them is enough.
    fn fit(&self, connection: &Connection, direction: Direction) -> Fit {
        self.selecting(connection, direction).iter().map(Selecting::fit).max().unwrap_or(Fit::Yes)
    }

    fn selecting(&self, connection: &Connection, direction: Direction) -> Vec<Selecting<'_>> {
        let (own, other) = connection.ends(direction);
        let Some(pod) = own.selectable() else { return Vec::new() };
        let policies = self.by_namespace.get(&pod.name.namespace).into_iter().flatten();
        let selecting = policies.filter(|(_, spec)| matches(spec.pod_selector.as_ref(), &pod.labels));
        let judged = selecting.filter_map(|(name, spec)| {
            let rules = rules(spec, direction)?.into_iter().map(|rule| {
                let fit = rule.peers.iter().map(|peer| self.is_peer(peer, &name.namespace, other)).max();
                let has_port = rule.ports.is_empty() || rule.ports.iter().any(|port| connection.is_port(port));
                (rule, fit.unwrap_or(Fit::Yes), has_port)
            });
            Some(Selecting { name, rules: rules.collect() })
        });
        judged.collect()
    }

    fn is_peer(&self, peer: &NetworkPolicyPeer, own_namespace: &str, party: &Party) -> Fit {
        let fit = |is_so| if is_so { Fit::Yes } else { Fit::No };
        if let Some(block) = &peer.ip_block {
            let has = |cidr: &String| cidr.parse().is_ok_and(|network: IpNet| network.contains(&party.ip));
            return fit(has(&block.cidr) && !block.except.iter().flatten().any(has));
        }
        let Some(pod) = party.selectable().filter(|pod| matches(peer.pod_selector.as_ref(), &pod.labels)) else {
            return Fit::No;
        };
        match (&peer.namespace_selector, self.namespaces.as_ref().and_then(|all| all.get(&pod.name.namespace))) {
            (None, _) => fit(pod.name.namespace == own_namespace),
            (Some(selector), Some(labels)) => fit(matches(Some(selector), labels)),
            (Some(selector), None) if *selector == LabelSelector::default() => Fit::Yes,
            (Some(_), None) => Fit::Unknown,
        }
    }
}

/// `None` if the policy says nothing of that direction.
fn rules(spec: &NetworkPolicySpec, direction: Direction) -> Option<Vec<Rule<'_>>> {
    fn rule<'a>(peers: &'a Option<Vec<NetworkPolicyPeer>>, ports: &'a Option<Vec<NetworkPolicyPort>>) -> Rule<'a> {
        Rule { peers: peers.as_deref().unwrap_or_default(), ports: ports.as_deref().unwrap_or_default() }
    }
    // The API server fills the types in.
    spec.policy_types.iter().flatten().any(|it| *it == format!("{direction:?}")).then(|| match direction {
        Direction::Egress => spec.egress.iter().flatten().map(|it| rule(&it.to, &it.ports)).collect(),
        Direction::Ingress => spec.ingress.iter().flatten().map(|it| rule(&it.from, &it.ports)).collect(),
    })
}

fn selector(selector: Option<&LabelSelector>) -> Option<Selector> {
    selector.cloned().unwrap_or_default().try_into().ok()
}

fn matches(wanted: Option<&LabelSelector>, labels: &Labels) -> bool {
    selector(wanted).is_some_and(|selector| selector.matches(labels))
}
