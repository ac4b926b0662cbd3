//! What Kubernetes intends: from the API server, or from a file of what `kubectl get` printed.

pub mod api;
mod catalog;
mod convert;
pub mod credentials;
mod file;
mod sources;

pub use catalog::Catalog;
pub use sources::{Server, Sources};
