//! What Kubernetes intends: from the API server, or from a file of what `kubectl get` printed.
//!
//! This crate is internal to kptrace, and may change in any release.

pub mod api;
mod catalog;
mod connection;
mod convert;
pub mod credentials;
mod documents;
mod endpoints;
pub mod file;
pub mod follow;
mod knowledge;
mod listed;
pub mod lookup;
mod node_pods;
pub mod pods;
pub mod policy;
mod proxy;
pub mod relay;
mod snapshot;
mod sources;
#[cfg(test)]
mod tests;

pub use catalog::{Catalog, Port, Service};
pub use knowledge::Knowledge;
pub use kube::Client;
pub use snapshot::{Snapshot, Trouble};
pub use sources::{Server, Sources};
