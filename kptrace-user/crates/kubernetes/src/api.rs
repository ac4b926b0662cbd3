//! Reads Pods and Nodes when asked.

use std::net::IpAddr;

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use kube::{Api, Client, api::ListParams};
use model::facts::cluster;
use model::facts::{ObjectName, cluster::Pod};
use smol_str::SmolStr;

use super::convert;

const MAX_PODS: u32 = 50;
pub(crate) const PAGE: u32 = 500;

/// The innermost cause, which is the one in plain words.
pub fn describe(mut error: &(dyn std::error::Error + 'static)) -> String {
    loop {
        match (error.downcast_ref(), error.source()) {
            (Some(kube::Error::Api(status)), _) => return status.message.clone(),
            (_, Some(source)) => error = source,
            (_, None) => return error.to_string(),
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
    let (nodes, mut page, mut all) =
        (Api::<core::Node>::all(client), ListParams::default().limit(PAGE / 5), Vec::new());
    loop {
        let list = nodes.list(&page).await?;
        all.extend(list.iter().map(convert));
        match list.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => page = page.continue_token(&token),
            None => return Ok(all),
        }
    }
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
