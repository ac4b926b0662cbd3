//! Lists and watches Services and their endpoints, and reads Pods and Nodes when asked.

use std::{fmt::Debug, net::IpAddr, pin::pin, time::Duration};

use anyhow::{Result, anyhow};
use futures::StreamExt;
use k8s_openapi::api::{core::v1 as core, discovery::v1::EndpointSlice};
use kube::{
    Api, Client, Resource,
    api::ListParams,
    runtime::watcher::{self, Event},
};
use model::{
    facts::{ObjectName, cluster::Pod},
    time::Moment,
};
use serde::de::DeserializeOwned;
use smol_str::SmolStr;

use super::{
    Catalog,
    convert::{self, ListsEndpoints},
};

/// A watch on a dead connection looks like one on a quiet cluster, so the server is asked this often.
const HEARTBEAT: Duration = Duration::from_secs(5);
const MAX_PODS: u32 = 50;
const PAGE: u32 = 500;

/// What a [`follow`] tells its caller.
pub enum News<'a> {
    /// To be applied to the catalog that is being filled, or to the current one once it is complete.
    Change(Box<dyn FnOnce(&mut Catalog) + 'a>),
    /// The Services are all there, and the endpoints too unless this says why not.
    Complete { without_endpoints: Option<String> },
}

/// Lists and then watches, until something fails.
pub async fn follow(client: &Client, tell: impl Fn(News)) -> anyhow::Error {
    let pending = std::cell::Cell::new(2);
    let without_endpoints = std::cell::Cell::new(None);
    let listed = || {
        pending.set(pending.get() - 1);
        if pending.get() == 0 {
            tell(News::Complete { without_endpoints: without_endpoints.take() });
        }
    };
    let services = watch(client, listed, |service: core::Service, exists, now| {
        let name = convert::name(&service.metadata);
        tell(News::Change(Box::new(|catalog| {
            catalog.set_service(name, exists.then(|| convert::service(service)), now)
        })));
    });
    let endpoints = async {
        let listed = || {
            tell(News::Change(Box::new(|catalog| _ = catalog.slices.get_or_insert_default())));
            listed();
        };
        let mut error = watch(client, listed, on_slice::<EndpointSlice>(&tell)).await;
        // Before 1.21 there are only Endpoints, and some credentials may read one kind and not the other.
        if is_refusal(&error) && pending.get() > 0 {
            let older = watch(client, listed, on_slice::<core::Endpoints>(&tell)).await;
            error = if is_refusal(&older) { error } else { older };
        }
        error
    };
    let endpoints = async {
        let error = endpoints.await;
        if !is_refusal(&error) || pending.get() == 0 {
            return error;
        }
        without_endpoints.set(Some(describe(&error)));
        listed();
        std::future::pending().await
    };
    tokio::select! {
        error = services => error.into(),
        error = endpoints => error.into(),
        error = heartbeat(client) => error,
    }
}

fn on_slice<K: ListsEndpoints>(tell: &impl Fn(News)) -> impl Fn(K, bool, Option<Moment>) {
    move |object, exists, now| {
        if let Some((service, name, slice)) = object.into_slice() {
            tell(News::Change(Box::new(move |catalog| catalog.set_slice(service, name, exists.then_some(slice), now))));
        }
    }
}

/// `each` gets an object, whether it still exists, and the time if this is a change and not the listing.
async fn watch<K>(client: &Client, listed: impl Fn(), each: impl Fn(K, bool, Option<Moment>)) -> watcher::Error
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let config = watcher::Config::default().page_size(PAGE).timeout(60);
    let mut events = pin!(watcher::watcher(Api::<K>::all(client.clone()), config));
    loop {
        match events.next().await.unwrap_or(Err(watcher::Error::NoResourceVersion)) {
            Ok(Event::Init) => {}
            Ok(Event::InitApply(object)) => each(object, true, None),
            Ok(Event::InitDone) => listed(),
            Ok(Event::Apply(object)) => each(object, true, Some(host::now())),
            Ok(Event::Delete(object)) => each(object, false, Some(host::now())),
            Err(error) => return error,
        }
    }
}

async fn heartbeat(client: &Client) -> anyhow::Error {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        match tokio::time::timeout(HEARTBEAT, client.apiserver_version()).await {
            Ok(Ok(_) | Err(kube::Error::Api(_))) => {}
            Ok(Err(error)) => return error.into(),
            Err(_) => return anyhow!("it does not answer"),
        }
    }
}

fn is_refusal(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.is_forbidden() || status.is_not_found())
}

/// Whether the watch has only fallen too far behind, which listing again mends.
pub fn is_expired(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(watcher::Error::WatchError(status)) if status.code == 410)
}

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

/// The whole catalog, once, and why it has no endpoints if it has none.
pub async fn list(client: &Client) -> Result<(Catalog, Option<String>)> {
    let (catalog, done) = (std::cell::RefCell::new(Catalog::default()), tokio::sync::Notify::new());
    let lack = std::cell::Cell::new(None);
    let following = follow(client, |news| match news {
        News::Change(change) => change(&mut catalog.borrow_mut()),
        News::Complete { without_endpoints } => {
            lack.set(without_endpoints);
            done.notify_one();
        }
    });
    tokio::select! {
        biased;
        () = done.notified() => Ok((catalog.take(), lack.take())),
        error = following => Err(anyhow!(describe(error.as_ref()))),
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
