//! Service meshes, which redirect a pod's connections to a proxy beside its server.

use super::Owner;

pub static ISTIO: Owner = Owner::new("Istio", &["ISTIO_", "istio-"]);
pub static LINKERD: Owner = Owner::new("Linkerd", &["PROXY_INIT_"]);
pub static CONSUL: Owner = Owner::new("Consul", &["CONSUL_"]);
pub static KUMA: Owner = Owner::new("Kuma", &["KUMA_MESH_"]);
