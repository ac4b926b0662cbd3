//! What Kubernetes intends: from the API server, or from a file of what `kubectl get` printed.

pub mod api;
mod catalog;
mod convert;
pub mod credentials;
mod file;
mod snapshot;
mod sources;

pub use catalog::{Catalog, Port, Service};
pub use snapshot::{Snapshot, Trouble};
pub use sources::{Server, Sources};
