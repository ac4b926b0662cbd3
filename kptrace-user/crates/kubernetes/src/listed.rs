//! One page of Services or of their endpoints, without the bulk of their metadata. Most of an object's text says
//! who manages which field, and building that would take much of a large cluster's listing.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{core::v1 as core, discovery::v1 as discovery},
    apimachinery::pkg::apis::meta::v1::{ListMeta, ManagedFieldsEntry, ObjectMeta, Time},
};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Page {
    pub metadata: ListMeta,
    pub items: Option<Vec<Item>>,
}

/// It has the fields of all three kinds.
#[derive(Deserialize)]
pub struct Item {
    metadata: Metadata,
    spec: Option<core::ServiceSpec>,
    status: Option<core::ServiceStatus>,
    endpoints: Option<Vec<discovery::Endpoint>>,
    ports: Option<Vec<discovery::EndpointPort>>,
    subsets: Option<Vec<core::EndpointSubset>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    namespace: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    creation_timestamp: Option<Time>,
    managed_fields: Option<Vec<Write>>,
}

#[derive(Deserialize)]
struct Write {
    time: Option<Time>,
}

impl From<Metadata> for ObjectMeta {
    fn from(Metadata { name, namespace, labels, creation_timestamp, managed_fields }: Metadata) -> Self {
        let entry = |Write { time }| ManagedFieldsEntry { time, ..Default::default() };
        let managed_fields = managed_fields.map(|writes| writes.into_iter().map(entry).collect());
        Self { name, namespace, labels, creation_timestamp, managed_fields, ..Self::default() }
    }
}

impl From<Item> for core::Service {
    fn from(Item { metadata, spec, status, .. }: Item) -> Self {
        Self { metadata: metadata.into(), spec, status }
    }
}

impl From<Item> for discovery::EndpointSlice {
    fn from(Item { metadata, endpoints, ports, .. }: Item) -> Self {
        Self { metadata: metadata.into(), endpoints: endpoints.unwrap_or_default(), ports, ..Self::default() }
    }
}

impl From<Item> for core::Endpoints {
    fn from(Item { metadata, subsets, .. }: Item) -> Self {
        Self { metadata: metadata.into(), subsets }
    }
}
