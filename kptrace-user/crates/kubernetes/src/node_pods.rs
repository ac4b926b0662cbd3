//! Names the Pods of one node by their addresses. Pods are too large to watch, so they are listed when a name is wanted.

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use kube::{Api, Client, api::ListParams};
use model::{
    facts::{ObjectName, cluster::Pod},
    time::Moment,
};
use tokio::sync::Mutex;

use crate::convert;

/// One listing answers every question for this long, however many there are.
const FRESH_FOR: Duration = Duration::from_secs(1);

/// When it ended, and its Pods. It has none if it failed.
type Listing = (Moment, Vec<Pod>);

#[derive(Clone, Default)]
pub struct NodePods(Arc<Mutex<Option<Listing>>>);

impl NodePods {
    pub async fn name_at(&self, client: Client, node: &str, ip: IpAddr) -> Option<ObjectName> {
        let mut last = self.0.lock().await;
        if last.as_ref().is_none_or(|(listed_at, _)| host::now().since(*listed_at) > FRESH_FOR) {
            let pods = list(client, node).await.inspect_err(|error| log::info!("cannot list Pods: {error}"));
            *last = Some((host::now(), pods.unwrap_or_default()));
        }
        name_at(last.iter().flat_map(|(_, pods)| pods), ip)
    }
}

/// `None` if several have the address, as while a new Pod takes over from one that is being deleted.
pub fn name_at<'a>(pods: impl Iterator<Item = &'a Pod>, ip: IpAddr) -> Option<ObjectName> {
    let mut holders = pods.filter(|pod| pod.addresses.contains(&ip));
    Some(holders.next().filter(|_| holders.next().is_none())?.name.clone())
}

/// From the API server's cache, which has an index by node.
async fn list(client: Client, node: &str) -> Result<Vec<Pod>> {
    let of_node = ListParams::default().fields(&format!("spec.nodeName={node}")).match_any();
    Ok(Api::<core::Pod>::all(client).list(&of_node).await?.iter().map(convert::pod).collect())
}
