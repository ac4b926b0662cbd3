//! Asks the API server for Pods and Nodes, and puts its errors into words.

use std::{error::Error, fmt::Debug, io, net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1 as core;
use kube::{Api, Client, api::ListParams};
use model::facts::{
    ObjectName,
    cluster::{self, Pod},
};
use serde::de::DeserializeOwned;
use smol_str::SmolStr;
use tokio::time::timeout;

use super::{connection, convert};

const PAGE_PATIENCE: Duration = Duration::from_secs(15);
const MAX_PODS: u32 = 50;
pub(crate) const PAGE: u32 = 500;

/// The innermost cause, which is the one in plain words, in one line.
pub fn describe(mut error: &(dyn Error + 'static)) -> String {
    loop {
        // An `io::Error` does not give what it wraps as its source.
        let wrapped = error.downcast_ref().and_then(io::Error::get_ref).map(|inner| inner as &dyn Error);
        match (error.downcast_ref(), error.downcast_ref(), wrapped.or(error.source())) {
            (Some(kube::Error::Api(status)), ..) if status.code == 401 => {
                return "it does not accept these credentials (Unauthorized)".into();
            }
            (Some(kube::Error::Api(status)), ..) => return first_line(&status.message),
            (_, Some(tls), _) => return connection::describe_tls(tls),
            (.., Some(source)) => error = source,
            (.., None) => return first_line(&error.to_string()),
        }
    }
}

fn first_line(text: &str) -> String {
    text.lines().next().unwrap_or_default().into()
}

pub fn is_forbidden(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 403)
}

/// Keeps only what `keep` makes of each object, since Pods and Nodes are large.
pub async fn list<K, T>(api: Api<K>, mut page: ListParams, keep: impl Fn(K) -> Option<T>) -> Result<Vec<T>>
where
    K: Clone + DeserializeOwned + Debug,
{
    let mut kept = Vec::new();
    page.limit = Some(PAGE / 5);
    loop {
        let list = timeout(PAGE_PATIENCE, api.list(&page)).await.ok().context("it does not answer")??;
        kept.extend(list.items.into_iter().filter_map(&keep));
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

pub async fn pod(client: Client, name: &ObjectName) -> Result<Pod> {
    Ok(convert::pod(&Api::namespaced(client, &name.namespace).get(&name.name).await?))
}

pub async fn pods(client: Client, namespace: &str, selector: &str) -> Result<Vec<Pod>> {
    let pods = Api::namespaced(client, namespace).list(&ListParams::default().labels(selector).limit(MAX_PODS)).await?;
    Ok(pods.iter().map(convert::pod).collect())
}

pub enum Membership {
    Node(SmolStr),
    /// The cluster has Nodes, and none is this machine.
    Stranger,
    Unknown,
}

fn listed(node: &core::Node) -> Vec<IpAddr> {
    let all = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    all.filter_map(|address| address.address.parse().ok()).collect()
}

pub async fn nodes(client: Client) -> Result<Vec<cluster::Node>> {
    let convert = |node: &core::Node| cluster::Node {
        name: convert::name(&node.metadata).name,
        addresses: listed(node),
        pod_networks: node.spec.iter().flat_map(|spec| &spec.pod_cidrs).flatten().flat_map(|it| it.parse()).collect(),
    };
    list(Api::all(client), ListParams::default(), |node| Some(convert(&node))).await
}

pub async fn node_addresses(client: &Client, name: &str) -> Result<Vec<IpAddr>> {
    Ok(listed(&Api::all(client.clone()).get(name).await?))
}

pub async fn membership(client: &Client, hostname: &str, addresses: &[IpAddr]) -> Membership {
    let is_this = |node: &core::Node| match listed(node) {
        none if none.is_empty() => node.metadata.name.as_deref() == Some(hostname),
        some => some.iter().any(|ip| addresses.contains(ip)),
    };
    let nodes = Api::<core::Node>::all(client.clone());
    if nodes.get(hostname).await.is_ok_and(|node| is_this(&node)) {
        return Membership::Node(hostname.into());
    }
    let (mut page, mut has_others) = (ListParams::default().limit(PAGE / 5), false);
    while let Ok(list) = nodes.list(&page).await {
        if let Some(node) = list.iter().find(|node| is_this(node)) {
            return Membership::Node(convert::name(&node.metadata).name);
        }
        has_others |= list.iter().any(|node| !listed(node).is_empty());
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return if has_others { Membership::Stranger } else { Membership::Unknown };
        }
    }
    Membership::Unknown
}
