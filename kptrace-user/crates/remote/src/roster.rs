//! Finds the nodes, and the DaemonSet's pod on each.

use std::net::IpAddr;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, api::ListParams};
use kubernetes::{Client, api::list};
use model::{facts::ObjectName, report::NodeProblem};
use smol_str::SmolStr;

use super::Trouble;

const LABELS: &str = "app.kubernetes.io/name=kptrace,app.kubernetes.io/component=agent";
/// The labels of Nodes that are no machines, and serve no NodePort.
const VIRTUAL: [(&str, &str); 2] = [("type", "virtual-kubelet"), ("eks.amazonaws.com/compute-type", "fargate")];

/// The nodes of one piece of work.
#[derive(Clone)]
pub struct Roster {
    pub posts: Vec<Post>,
    pub(crate) client: Client,
    /// The namespace of the DaemonSet, if there is one.
    pub(crate) daemon_set: Option<String>,
    /// Whether every node was asked for.
    pub(crate) takes_new_nodes: bool,
}

#[derive(Clone)]
pub struct Post {
    pub node: SmolStr,
    /// Whether its Node says that it is not ready. Its kubelet may still answer.
    pub is_unready: bool,
    /// Those on which it would serve NodePorts, the likeliest first.
    pub addresses: Vec<IpAddr>,
    /// `None` unless it is a Linux machine.
    pub(crate) system: Option<System>,
    pub host: Result<AgentHost, Trouble>,
}

#[derive(Clone)]
pub(crate) struct System {
    /// As Go names it.
    pub architecture: String,
    pub kernel: String,
}

/// Where a node's agent runs.
#[derive(Clone, Debug, PartialEq)]
pub enum AgentHost {
    DaemonSet(ObjectName),
    /// A pod that this client has made.
    OnDemand(ObjectName),
    /// The client is on that node, and starts the agent as its child.
    ThisMachine,
}

impl Post {
    pub(crate) fn new(node: SmolStr) -> Self {
        let host = Err(Trouble::new(NodeProblem::NoAgent, "the DaemonSet has no pod there"));
        Self { node, is_unready: false, addresses: Vec::new(), system: None, host }
    }
}

pub async fn nodes(client: &Client) -> Result<Vec<Post>> {
    list(Api::all(client.clone()), ListParams::default(), vacant).await
}

/// The DaemonSet's pods, each with its node and nothing else of that.
pub async fn pods(client: &Client, namespace: &str) -> Result<Vec<Post>> {
    list(Api::namespaced(client.clone(), namespace), ListParams::default().labels(LABELS), agent).await
}

fn vacant(node: Node) -> Option<Post> {
    let (status, labels) = (node.status.unwrap_or_default(), node.metadata.labels.unwrap_or_default());
    let is_unready = status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status != "True");
    let is_virtual = VIRTUAL.iter().any(|(key, value)| labels.get(*key).is_some_and(|own| own == value));
    let mut listed = status.addresses.filter(|_| !is_virtual).unwrap_or_default();
    listed.sort_by_key(|address| address.type_ != "InternalIP");
    let addresses = listed.iter().filter_map(|address| address.address.parse().ok()).collect();
    let info = status.node_info.filter(|info| info.operating_system == "linux" && !is_virtual);
    let system = info.map(|info| System { architecture: info.architecture, kernel: info.kernel_version });
    Some(Post { is_unready, addresses, system, ..Post::new(node.metadata.name?.into()) })
}

fn agent(pod: Pod) -> Option<Post> {
    let (name, node, status) = (pod.metadata.name?, pod.spec?.node_name?, pod.status.unwrap_or_default());
    let mut states = status.container_statuses.into_iter().flatten().filter_map(|container| container.state);
    let waiting = states.find_map(|state| state.waiting?.reason);
    let obstacle = match (pod.metadata.deletion_timestamp, waiting, status.phase) {
        (Some(_), ..) => Some("being deleted".into()),
        (_, Some(reason), _) => Some(format!("in {reason}")),
        (.., phase) => Some(phase.unwrap_or("Pending".into())).filter(|phase| phase != "Running"),
    };
    let trouble = obstacle.map(|obstacle| Trouble::new(NodeProblem::NoAgent, format!("its pod {name} is {obstacle}")));
    let name = ObjectName { namespace: pod.metadata.namespace.unwrap_or_default().into(), name: name.into() };
    Some(Post { host: trouble.map_or(Ok(AgentHost::DaemonSet(name)), Err), ..Post::new(node.into()) })
}
