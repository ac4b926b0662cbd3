//! Lists Services and their endpoints once, and then watches them. A watch that breaks goes on where it was.

use std::{
    cell::{Cell, RefCell},
    fmt::Debug,
    pin::pin,
    time::Duration,
};

use anyhow::{Result, anyhow};
use futures::TryStreamExt;
use k8s_openapi::api::{core::v1 as core, discovery::v1::EndpointSlice};
use kube::{
    Api, Client, Resource,
    api::{ListParams, WatchEvent, WatchParams},
    core::Request,
};
use model::time::Moment;
use serde::de::DeserializeOwned;

use crate::{
    Catalog,
    api::{PAGE, describe},
    convert::{self, ListsEndpoints},
    listed::{Item, Page},
};

/// A watch on a dead connection looks like one on a quiet cluster, so the server is asked this often.
const HEARTBEAT: Duration = Duration::from_secs(5);
const PAGE_LIMIT: Duration = Duration::from_secs(30);
const WATCH_SECONDS: u32 = 60;
/// Between two requests of a watch, so that a server or proxy that ends each at once is not flooded.
const MIN_WATCH: Duration = Duration::from_secs(1);

pub struct Listing {
    pub catalog: Catalog,
    pub versions: Versions,
    /// Why the catalog has no endpoints, if it has none.
    pub without_endpoints: Option<String>,
}

/// The resource versions up to which a catalog is current.
pub struct Versions {
    services: String,
    endpoints: Option<(EndpointKind, String)>,
}

#[derive(Clone, Copy)]
enum EndpointKind {
    Slices,
    Endpoints,
}

pub enum Interruption {
    /// The watch can go on from its versions.
    Broken(String),
    /// The server no longer has the changes since then, so all must be listed again.
    Expired,
}

/// What a watch tells its caller.
pub enum News<'a> {
    /// The server has accepted the watches.
    Watching,
    Change(Box<dyn FnOnce(&mut Catalog) + 'a>),
}

trait Followed: From<Item> + Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static {
    /// `now` is `None` in a listing.
    fn apply(self, catalog: &mut Catalog, exists: bool, now: Option<Moment>);
}

impl Followed for core::Service {
    fn apply(self, catalog: &mut Catalog, exists: bool, now: Option<Moment>) {
        let (name, clock) = (convert::name(&self.metadata), host::clock());
        catalog.note_written(&name, convert::written_at(&self.metadata, clock).filter(|_| now.is_none()), clock.moment);
        catalog.set_service(name, exists.then(|| convert::service(self)), now);
    }
}

impl<K> Followed for K
where
    K: ListsEndpoints + From<Item> + Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    fn apply(self, catalog: &mut Catalog, exists: bool, now: Option<Moment>) {
        let clock = host::clock();
        let written_at = convert::written_at(self.meta(), clock).filter(|_| now.is_none());
        if let Some((service, name, slice)) = self.into_slice() {
            catalog.note_written(&service, written_at, clock.moment);
            catalog.set_slice(service, name, exists.then_some(slice), now);
        }
    }
}

/// `has_begun` is set once the server has sent a first page.
pub async fn list(client: &Client, has_begun: &Cell<bool>) -> Result<Listing> {
    list_in(None, client, has_begun).await
}

/// Of one namespace, or of all.
pub(crate) async fn list_in(namespace: Option<&str>, client: &Client, has_begun: &Cell<bool>) -> Result<Listing> {
    let catalog = RefCell::new(Catalog::default());
    let endpoints = async {
        match list_kind::<EndpointSlice>(namespace, client, &catalog, has_begun).await {
            Ok(version) => Ok(Ok((EndpointKind::Slices, version))),
            // Before 1.21 there are only Endpoints, and some credentials may read one kind and not the other.
            Err(error) if is_refusal(&error) => {
                match list_kind::<core::Endpoints>(namespace, client, &catalog, has_begun).await {
                    Ok(version) => Ok(Ok((EndpointKind::Endpoints, version))),
                    Err(older) if is_refusal(&older) => Ok(Err(describe(&error))),
                    Err(older) => Err(older),
                }
            }
            Err(error) => Err(error),
        }
    };
    let (services, endpoints) =
        tokio::try_join!(list_kind::<core::Service>(namespace, client, &catalog, has_begun), endpoints)
            .map_err(|error| anyhow!(describe(&error)))?;
    let mut catalog = catalog.into_inner();
    if endpoints.is_ok() {
        catalog.endpoints.get_or_insert_default();
    }
    let without_endpoints = endpoints.as_ref().err().cloned();
    Ok(Listing { catalog, without_endpoints, versions: Versions { services, endpoints: endpoints.ok() } })
}

/// Returns the listing's resource version.
async fn list_kind<K: Followed>(
    namespace: Option<&str>,
    client: &Client,
    catalog: &RefCell<Catalog>,
    has_begun: &Cell<bool>,
) -> kube::Result<String> {
    let (api, mut page) = (Request::new(K::url_path(&(), namespace)), ListParams::default().limit(PAGE));
    loop {
        let list: Page =
            within(PAGE_LIMIT, client.request(api.list(&page).map_err(kube::Error::BuildRequest)?)).await?;
        has_begun.set(true);
        list.items.into_iter().flatten().for_each(|item| K::from(item).apply(&mut catalog.borrow_mut(), true, None));
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(list.metadata.resource_version.unwrap_or_default());
        }
    }
}

fn is_refusal(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.is_forbidden() || status.is_not_found())
}

/// Tells each change after `versions`, and keeps those up to date.
pub async fn watch(client: &Client, versions: &mut Versions, tell: impl Fn(News)) -> Interruption {
    let Versions { services, endpoints } = versions;
    let unanswered = Cell::new(1 + usize::from(endpoints.is_some()));
    let tell = |news: News| match news {
        News::Watching if unanswered.replace(unanswered.get() - 1) > 1 => {}
        news => tell(news),
    };
    let endpoints = async {
        match endpoints {
            Some((EndpointKind::Slices, version)) => watch_kind::<EndpointSlice>(client, version, &tell).await,
            Some((EndpointKind::Endpoints, version)) => watch_kind::<core::Endpoints>(client, version, &tell).await,
            None => std::future::pending().await,
        }
    };
    let ended = tokio::select! {
        ended = watch_kind::<core::Service>(client, services, &tell) => ended,
        ended = endpoints => ended,
        reason = heartbeat(client) => return Interruption::Broken(reason),
    };
    match ended {
        Ok(()) => Interruption::Expired,
        Err(kube::Error::Api(status)) if status.code == 410 => Interruption::Expired,
        Err(error) => Interruption::Broken(describe(&error)),
    }
}

/// Returns `Ok` when the server says that it cannot go on from this version.
async fn watch_kind<K: Followed>(client: &Client, version: &mut String, tell: &impl Fn(News)) -> kube::Result<()> {
    let (api, mut is_first) = (Api::<K>::all(client.clone()), true);
    loop {
        let next_request = tokio::time::sleep(MIN_WATCH);
        let mut events =
            pin!(within(HEARTBEAT, api.watch(&WatchParams::default().timeout(WATCH_SECONDS), version)).await?);
        if std::mem::take(&mut is_first) {
            tell(News::Watching);
        }
        while let Some(event) = events.try_next().await? {
            let (object, exists) = match event {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, true),
                WatchEvent::Deleted(object) => (object, false),
                WatchEvent::Bookmark(bookmark) => {
                    *version = bookmark.metadata.resource_version;
                    continue;
                }
                WatchEvent::Error(status) if status.code == 410 => return Ok(()),
                WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
            };
            if let Some(latest) = &object.meta().resource_version {
                version.clone_from(latest);
            }
            tell(News::Change(Box::new(move |catalog| object.apply(catalog, exists, Some(host::now())))));
        }
        next_request.await;
    }
}

async fn heartbeat(client: &Client) -> String {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        match within(HEARTBEAT, client.apiserver_version()).await {
            Ok(_) | Err(kube::Error::Api(_)) => {}
            Err(error) => return describe(&error),
        }
    }
}

/// A request may go out on a connection that has died since it was last used.
async fn within<T>(limit: Duration, request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(limit, request)
        .await
        .unwrap_or_else(|_| Err(kube::Error::Service("it does not answer".into())))
}
