//! Finds an object by the name that an operator gave, or else the names that are near it.

use std::cell::Cell;

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
    core::Selector,
};
use model::{facts::ObjectName, text};

use crate::{
    Catalog, Server, api, convert, follow,
    pods::{self, Pod},
};

/// The kinds whose pods are chosen by a selector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    Deployment,
    StatefulSet,
    DaemonSet,
    ReplicaSet,
    Job,
}

impl Server {
    pub async fn pod(&self, name: &ObjectName) -> Result<Pod> {
        match pods::get(&self.client, name).await.map_err(|error| self.complaint(&error))? {
            Some(pod) => Ok(pod),
            None => Err(self.missing(&GroupVersionKind::gvk("", "v1", "Pod"), name).await),
        }
    }

    /// As kubectl takes it.
    pub async fn selector_of(&self, workload: Workload, name: &ObjectName) -> Result<String> {
        let group = if workload == Workload::Job { "batch" } else { "apps" };
        let kind = GroupVersionKind::gvk(group, "v1", &format!("{workload:?}"));
        let found = self.objects(&kind, Some(&name.namespace)).get_opt(&name.name).await;
        let Some(mut object) = found.map_err(|error| self.complaint(&error.into()))? else {
            return Err(self.missing(&kind, name).await);
        };
        let selector: LabelSelector = serde_json::from_value(object.data["spec"]["selector"].take())
            .with_context(|| format!("{workload:?} {name} has no selector"))?;
        Ok(Selector::try_from(selector)?.to_string())
    }

    /// The Services of one namespace, or of all.
    pub async fn catalog(&self, namespace: Option<&str>) -> Result<Catalog> {
        let listing = follow::list_in(namespace, &self.client, &Cell::default()).await;
        let listing = listing.map_err(|error| self.complaint(&error))?;
        match listing.without_endpoints {
            Some(reason) => bail!("cannot read endpoints from the API server: {reason}"),
            None => Ok(listing.catalog),
        }
    }

    pub async fn missing_service(&self, name: &ObjectName) -> anyhow::Error {
        self.missing(&GroupVersionKind::gvk("", "v1", "Service"), name).await
    }

    /// ". Did you mean …?", or nothing.
    pub async fn services_near(&self, name: &ObjectName) -> String {
        self.near(&GroupVersionKind::gvk("", "v1", "Service"), name).await
    }

    async fn missing(&self, kind: &GroupVersionKind, name: &ObjectName) -> anyhow::Error {
        let noun = if kind.kind == "Pod" { "pod" } else { &kind.kind };
        anyhow!("there is no {noun} {name}{}", self.near(kind, name).await)
    }

    /// The same name in another namespace is the likeliest, and then a like one in the same.
    async fn near(&self, kind: &GroupVersionKind, name: &ObjectName) -> String {
        let names = async |namespace, wanted| {
            let name = |object: DynamicObject| Some(convert::name(&object.metadata));
            api::list(self.objects(kind, namespace), wanted, name).await.unwrap_or_default()
        };
        let namesakes = names(None, ListParams::default().fields(&format!("metadata.name={}", name.name)));
        let (namesakes, neighbours) = tokio::join!(namesakes, names(Some(&name.namespace), ListParams::default()));
        text::near(&name.name, namesakes.into_iter().chain(neighbours), |other| &other.name)
    }

    fn objects(&self, kind: &GroupVersionKind, namespace: Option<&str>) -> Api<DynamicObject> {
        let (client, resource) = (self.client.clone(), ApiResource::from_gvk(kind));
        match namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        }
    }
}
