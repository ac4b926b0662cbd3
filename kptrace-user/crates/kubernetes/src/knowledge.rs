//! What is known of Services at each moment: from the API server, else the file, else the rules.

use std::time::Duration;

use kube::Client;
use model::{
    facts::{
        Answer, ObjectName, Topic,
        cluster::{ServiceLookup, Source},
    },
    net::{Address, Protocol},
    text,
};
use smol_str::SmolStr;
use tokio::time::timeout;

use crate::{
    Catalog, api,
    node_pods::{self, NodePods},
};

const POD_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub struct Knowledge {
    pub file: Option<Catalog>,
    /// The last complete listing, with the changes since.
    pub api: Option<Catalog>,
    /// The Services that the operator asked about, which are named first where several share a pod.
    pub preferred: Vec<ObjectName>,
    pub is_live: bool,
    pub wrong_cluster: Option<String>,
    pub node: Option<SmolStr>,
    /// Whether the API server may still answer soon enough to be waited for.
    pub is_awaited: bool,
    /// Whether the selection may have to change.
    pub is_changed: bool,
    pub node_pods: NodePods,
}

impl Knowledge {
    pub fn catalog(&self) -> Option<(&Catalog, Source)> {
        let api = self.api.as_ref().map(|catalog| (catalog, Source::Api));
        api.or(self.file.as_ref().map(|catalog| (catalog, Source::File)))
    }

    fn lookup(&self, protocol: Protocol, destination: Address) -> ServiceLookup {
        let catalog = self.catalog();
        ServiceLookup {
            source: catalog.map_or(Source::Rules, |(_, source)| source),
            is_live: self.is_live,
            wrong_cluster: self.wrong_cluster.clone(),
            matches: catalog
                .map(|(catalog, _)| catalog.matches(protocol, destination, &self.preferred, host::now()))
                .unwrap_or_default(),
            node: self.node.clone(),
            deleted_at: catalog.and_then(|(catalog, _)| catalog.deleted_at),
        }
    }

    /// The answer, if it is in memory.
    pub fn answer(&self, protocol: Protocol, topic: &Topic) -> Option<Answer> {
        let catalog = || self.catalog().map(|(catalog, _)| catalog);
        match topic {
            Topic::Services(destination) => Some(Answer::Services(self.lookup(protocol, *destination).into())),
            Topic::PortUses(port) => Some(Answer::PortUses(catalog()?.port_uses(*port).into())),
            Topic::PortsAt(ip) => Some(Answer::PortsAt(catalog()?.ports_at(*ip).into())),
            Topic::SelectedPods(service) => Some(Answer::SelectedPods(catalog()?.selected_pods(service)?.into())),
            Topic::Pod(name) => {
                Some(Answer::Pod(catalog()?.pods.iter().find(|(pod, _)| pod.name == *name)?.0.clone().into()))
            }
            Topic::PodAt((_, ip)) if self.api.is_none() => {
                Some(Answer::PodAt(node_pods::name_at(catalog()?.pods.iter().map(|(pod, _)| pod), *ip).into()))
            }
            _ => None,
        }
    }

    /// Pods and Nodes are too large to watch, so they are asked for when a diagnosis needs them.
    pub fn ask_server(&self, client: Client, topic: Topic) -> impl Future<Output = Option<Answer>> + use<> {
        let selector = match &topic {
            Topic::SelectedPods(name) => {
                self.catalog().and_then(|(catalog, _)| Some(text::selector(&catalog.services.get(name)?.selector)))
            }
            _ => None,
        };
        let (node, node_pods) = (self.node.clone().unwrap_or_else(host::name), self.node_pods.clone());
        let asking = async move {
            match (topic, selector) {
                (Topic::Pod(name), _) => Some(Answer::Pod(api::pod(client, &name).await.ok()?.into())),
                (Topic::PodAt((_, ip)), _) => Some(Answer::PodAt(node_pods.name_at(client, &node, ip).await.into())),
                (Topic::Nodes(()), _) => Some(Answer::Nodes(api::nodes(client).await.ok()?.into())),
                (Topic::SelectedPods(name), Some(selector)) => {
                    Some(Answer::SelectedPods(api::pods(client, &name.namespace, &selector).await.ok()?.into()))
                }
                _ => None,
            }
        };
        async { timeout(POD_TIMEOUT, asking).await.ok().flatten() }
    }

    /// What is used in place of the API server, in words.
    pub fn fallback(&self) -> &'static str {
        match self.catalog() {
            Some((_, Source::Api)) => "what it last said",
            Some(_) => "the --services file",
            None => "kube-proxy's rules",
        }
    }
}
