//! Finds the nodes, and the DaemonSet's pod on each.

use std::{collections::BTreeMap, fmt::Debug, net::IpAddr, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Resource, api::ListParams};
use kubernetes::{Client, Server, api::describe};
use model::{report::NodeProblem, text};
use serde::de::DeserializeOwned;
use smol_str::SmolStr;
use tokio::time::timeout;

use super::{Trouble, manifest};

const LABELS: &str = "app.kubernetes.io/name=kptrace,app.kubernetes.io/component=agent";
/// The labels of Nodes that are no machines, and serve no NodePort.
const VIRTUAL: [(&str, &str); 2] = [("type", "virtual-kubelet"), ("eks.amazonaws.com/compute-type", "fargate")];
const PAGE: u32 = 100;
const PAGE_PATIENCE: Duration = Duration::from_secs(15);

pub struct Post {
    pub node: SmolStr,
    /// Whether its Node says that it is not ready. Its kubelet may still answer.
    pub is_unready: bool,
    /// Those on which it would serve NodePorts, the likeliest first.
    pub addresses: Vec<IpAddr>,
    /// The name of its running pod.
    pub pod: Result<String, Trouble>,
}

impl Post {
    fn new(node: SmolStr) -> Self {
        let pod = Err(Trouble::new(NodeProblem::NoAgent, "the DaemonSet has no pod there"));
        Self { node, is_unready: false, addresses: Vec::new(), pod }
    }
}

/// Those that are `wanted`, or all if none is, by name.
pub async fn take(server: &Server, namespace: &str, wanted: &[SmolStr]) -> Result<Vec<Post>> {
    let (pods, nodes) = (Api::namespaced(server.client.clone(), namespace), Api::all(server.client.clone()));
    let (pods, nodes) = tokio::join!(list(pods, LABELS, agent), list(nodes, "", vacant));
    let pods = pods.map_err(|error| match is_forbidden(&error) {
        true => anyhow!(
            "{}. Bind the role kptrace-user to this user, as docs/cluster.md shows. If the DaemonSet is not \
             installed, an administrator runs: {}",
            describe(error.as_ref()),
            manifest::install_command(namespace)
        ),
        false => anyhow!("cannot use the API server {}: {}", server.url, describe(error.as_ref())),
    })?;
    if pods.is_empty() {
        bail!(
            "the namespace {namespace} has no pod of kptrace's DaemonSet. Build its image with `cargo xtask image`, and install it with: {}",
            manifest::install_command(namespace)
        );
    }
    let nodes = nodes.unwrap_or_else(|error| {
        log::warn!("cannot list the nodes, so one without an agent goes unnoticed: {}", describe(error.as_ref()));
        Vec::new()
    });
    let mut posts: BTreeMap<_, _> = nodes.into_iter().map(|post| (post.node.clone(), post)).collect();
    for (node, pod) in pods {
        let post = posts.entry(node.clone()).or_insert_with(|| Post::new(node));
        // During an update a node may have two.
        if post.pod.is_err() {
            post.pod = pod.map_err(|trouble| trouble.on_node(post.is_unready));
        }
    }
    if let Some(unknown) = wanted.iter().find(|name| !posts.contains_key(*name)) {
        bail!("there is no node {unknown}; the cluster has {}", text::list(posts.keys()));
    }
    Ok(posts.into_values().filter(|post| wanted.is_empty() || wanted.contains(&post.node)).collect())
}

/// The nodes that have a running pod. Nodes are large, so they are not read again.
pub async fn running(client: &Client, namespace: &str) -> Result<Vec<Post>> {
    let pods = list(Api::namespaced(client.clone(), namespace), LABELS, agent).await?;
    Ok(pods.into_iter().filter(|(_, pod)| pod.is_ok()).map(|(node, pod)| Post { pod, ..Post::new(node) }).collect())
}

/// Keeps only what `keep` makes of each object, since a Node is large.
async fn list<K, T>(api: Api<K>, labels: &str, keep: fn(K) -> Option<T>) -> Result<Vec<T>>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    let (mut page, mut kept) = (ListParams::default().limit(PAGE), Vec::new());
    page.label_selector = Some(labels.into()).filter(|labels: &String| !labels.is_empty());
    loop {
        let list = timeout(PAGE_PATIENCE, api.list(&page)).await.ok().context("it does not answer")??;
        kept.extend(list.items.into_iter().filter_map(keep));
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

fn is_forbidden(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 403)
}

fn vacant(node: Node) -> Option<Post> {
    let (status, labels) = (node.status.unwrap_or_default(), node.metadata.labels.unwrap_or_default());
    let is_unready = status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status != "True");
    let is_virtual = VIRTUAL.iter().any(|(key, value)| labels.get(*key).is_some_and(|own| own == value));
    let mut listed = status.addresses.filter(|_| !is_virtual).unwrap_or_default();
    listed.sort_by_key(|address| address.type_ != "InternalIP");
    let addresses = listed.iter().filter_map(|address| address.address.parse().ok()).collect();
    Some(Post { is_unready, addresses, ..Post::new(node.metadata.name?.into()) })
}

fn agent(pod: Pod) -> Option<(SmolStr, Result<String, Trouble>)> {
    let (name, node, status) = (pod.metadata.name?, pod.spec?.node_name?, pod.status.unwrap_or_default());
    let mut states = status.container_statuses.into_iter().flatten().filter_map(|container| container.state);
    let waiting = states.find_map(|state| state.waiting?.reason);
    let obstacle = match (pod.metadata.deletion_timestamp, waiting, status.phase) {
        (Some(_), ..) => Some("being deleted".into()),
        (_, Some(reason), _) => Some(format!("in {reason}")),
        (.., phase) => Some(phase.unwrap_or("Pending".into())).filter(|phase| phase != "Running"),
    };
    let trouble = obstacle.map(|obstacle| Trouble::new(NodeProblem::NoAgent, format!("its pod {name} is {obstacle}")));
    Some((node.into(), trouble.map_or(Ok(name), Err)))
}
