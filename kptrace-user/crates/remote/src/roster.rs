//! Finds the nodes, and the DaemonSet's pod on each.

use std::{collections::BTreeMap, fmt::Debug, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Resource, api::ListParams};
use kubernetes::{Server, api::describe};
use model::{report::NodeProblem, text};
use serde::de::DeserializeOwned;
use smol_str::SmolStr;
use tokio::time::timeout;

use super::{Trouble, manifest};

const LABELS: &str = "app.kubernetes.io/name=kptrace,app.kubernetes.io/component=agent";
const PAGE: u32 = 100;
const PAGE_PATIENCE: Duration = Duration::from_secs(15);

pub struct Post {
    pub node: SmolStr,
    /// Whether its Node says that it is not ready. Its kubelet may still answer.
    pub is_unready: bool,
    /// The name of its running pod.
    pub pod: Result<String, Trouble>,
}

/// Those that are `wanted`, or all if none is, by name.
pub async fn take(server: &Server, namespace: &str, wanted: &[SmolStr]) -> Result<Vec<Post>> {
    let (pods, nodes) = (Api::namespaced(server.client.clone(), namespace), Api::all(server.client.clone()));
    let (pods, nodes) = tokio::join!(list(pods, LABELS, agent), list(nodes, "", readiness));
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
    let vacant = |node: &SmolStr, is_unready| {
        let pod = Err(Trouble::new(NodeProblem::NoAgent, "the DaemonSet has no pod there"));
        (node.clone(), Post { node: node.clone(), is_unready, pod })
    };
    let mut posts: BTreeMap<_, _> = nodes.iter().map(|(node, is_ready)| vacant(node, !is_ready)).collect();
    for (node, pod) in pods {
        let post = posts.entry(node.clone()).or_insert_with(|| vacant(&node, false).1);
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

fn readiness(node: Node) -> Option<(SmolStr, bool)> {
    let mut conditions = node.status.into_iter().flat_map(|status| status.conditions).flatten();
    let is_ready = conditions.find(|it| it.type_ == "Ready").is_none_or(|ready| ready.status == "True");
    Some((node.metadata.name?.into(), is_ready))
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
