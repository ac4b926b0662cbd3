//! Pods as the ends of a connection: where each is, and what a policy or a port's name can refer to.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    pin::pin,
};

use anyhow::{Result, anyhow};
use futures::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, Client,
    api::ListParams,
    runtime::{WatchStreamExt, watcher},
};
use model::{facts::ObjectName, net::Protocol, pod_selection::PodQuery, report};
use smol_str::SmolStr;

use crate::{api, convert};

/// The kubelet knows a static pod by another id than the API server does.
const MIRROR: &str = "kubernetes.io/config.mirror";

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub name: ObjectName,
    /// As its cgroup has it.
    pub uid: String,
    pub labels: Labels,
    pub node: Option<SmolStr>,
    pub node_address: Option<IpAddr>,
    /// None once it has ended.
    pub addresses: Vec<IpAddr>,
    pub is_host_network: bool,
    pub is_ready: bool,
    pub is_terminating: bool,
    /// "Running", or why it waits.
    pub state: String,
    pub containers: usize,
    /// The TCP ports that it declares, with their names.
    pub ports: Vec<(Option<String>, u16)>,
    pub udp_ports: Vec<(Option<String>, u16)>,
}

impl Pod {
    /// The address that tells its network namespace, unless that is the node's.
    pub fn own_address(&self) -> Option<IpAddr> {
        self.addresses.first().copied().filter(|_| !self.is_host_network)
    }

    pub fn ports_of(&self, protocol: Protocol) -> &[(Option<String>, u16)] {
        if protocol == Protocol::Udp { &self.udp_ports } else { &self.ports }
    }

    pub fn for_report(&self) -> report::Pod {
        report::Pod { name: self.name.clone(), node: self.node.clone() }
    }
}

impl From<core::Pod> for Pod {
    fn from(pod: core::Pod) -> Self {
        let brief = convert::pod(&pod);
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let has_ended = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let containers: Vec<_> =
            spec.containers.into_iter().chain(spec.init_containers.into_iter().flatten()).collect();
        let ports = |wanted: Protocol| {
            let all = containers.iter().flat_map(|container| container.ports.iter().flatten());
            let own = all.filter(|port| port.protocol.as_deref().unwrap_or("TCP") == wanted.name());
            own.filter_map(|port| Some((port.name.clone(), port.container_port.try_into().ok()?))).collect()
        };
        Self {
            name: brief.name,
            uid: pod.metadata.annotations.and_then(|mut it| it.remove(MIRROR)).or(pod.metadata.uid).unwrap_or_default(),
            labels: pod.metadata.labels.unwrap_or_default(),
            node: spec.node_name.map(Into::into),
            node_address: status.host_ip.and_then(|ip| ip.parse().ok()),
            addresses: status.pod_ips.iter().flatten().filter(|_| !has_ended).flat_map(|it| it.ip.parse()).collect(),
            is_host_network: spec.host_network == Some(true),
            is_ready: brief.is_ready,
            is_terminating: brief.is_terminating,
            state: brief.state,
            containers: containers.len(),
            ports: ports(Protocol::Tcp),
            udp_ports: ports(Protocol::Udp),
        }
    }
}

fn in_namespace(client: &Client, namespace: Option<&str>) -> Api<core::Pod> {
    namespace.map_or_else(|| Api::all(client.clone()), |namespace| Api::namespaced(client.clone(), namespace))
}

/// In one namespace or in all.
pub async fn list(client: &Client, namespace: Option<&str>, labels: Option<&str>) -> Result<Vec<Pod>> {
    let wanted = ListParams { label_selector: labels.map(Into::into), ..ListParams::default() };
    api::list(in_namespace(client, namespace), wanted, |pod| Some(pod.into())).await
}

pub async fn get(client: &Client, name: &ObjectName) -> Result<Option<Pod>> {
    Ok(in_namespace(client, Some(&name.namespace)).get_opt(&name.name).await?.map(Pod::from))
}

/// The one that has this address of its own, if that can be learned.
pub async fn at(client: &Client, ip: IpAddr) -> Option<Pod> {
    let holders = ListParams::default().fields(&format!("status.podIP={ip}"));
    let has_it = |pod: core::Pod| Some(Pod::from(pod)).filter(|pod| pod.own_address().is_some());
    api::list(in_namespace(client, None), holders, has_it).await.ok()?.pop()
}

/// Tells the addresses of the pods that are meant, as they change. It ends only if they cannot be listed at first,
/// or may not be watched.
pub async fn follow(client: &Client, query: &PodQuery, tell: impl Fn(BTreeSet<IpAddr>)) -> anyhow::Error {
    let wanted = watcher::Config {
        label_selector: query.labels.clone(),
        field_selector: query.name.as_ref().map(|name| format!("metadata.name={name}")),
        ..watcher::Config::default().page_size(100)
    };
    let mut events = pin!(watcher(in_namespace(client, query.namespace.as_deref()), wanted).default_backoff());
    let (mut pods, mut has_listed) = (BTreeMap::new(), false);
    let entry = |pod: &core::Pod| (convert::name(&pod.metadata), convert::pod(pod).addresses);
    while let Some(event) = events.next().await {
        let is_listing = matches!(event, Ok(watcher::Event::Init | watcher::Event::InitApply(_)) | Err(_));
        match event {
            Ok(watcher::Event::Init) => pods.clear(),
            Ok(watcher::Event::InitApply(pod) | watcher::Event::Apply(pod)) => pods.extend([entry(&pod)]),
            Ok(watcher::Event::Delete(pod)) => _ = pods.remove(&entry(&pod).0),
            Ok(watcher::Event::InitDone) => has_listed = true,
            Err(error) => {
                let reason = api::describe(&error);
                if !has_listed || reason.contains("forbidden") {
                    return anyhow!("cannot follow the selected pods: {reason}");
                }
                log::info!("cannot follow the selected pods for now: {reason}");
            }
        }
        if !is_listing {
            tell(pods.values().flatten().copied().collect());
        }
    }
    anyhow!("cannot follow the selected pods any more")
}
