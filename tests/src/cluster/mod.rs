//! Real Kubernetes components, and the objects that controllers and kubelets would write.

pub mod api;
mod control_plane;
pub mod kubelets;
pub mod objects;
pub mod proxy;
pub mod simulation;

pub use control_plane::{ControlPlane, User};
pub use proxy::Mode;
