//! What a diagnosis may ask about the node and the cluster, and the answers it has so far.
//!
//! A diagnosis does no I/O. It asks [`Facts`]; a question with no answer for the moment in question is
//! noted, someone else looks it up, and the diagnosis runs again. So a fact is read only when it is
//! needed, and a recording holds exactly the facts that were used.

pub mod cluster;
pub mod counter;
pub mod evaluation;
mod history;
pub mod hook_query;
pub mod ipvs;
pub mod kube_proxy;
pub mod node;
pub mod other_proxy;
mod query;
mod reading;
pub mod rules;
mod store;
#[cfg(test)]
mod tests;

use smol_str::SmolStr;

pub use self::{
    query::{Answer, Fact, Need, Query, Topic},
    reading::{Facts, Gaps, Reading},
    store::Store,
};

/// A Kubernetes object's namespace and name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectName {
    pub namespace: SmolStr,
    pub name: SmolStr,
}

impl std::fmt::Display for ObjectName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl std::str::FromStr for ObjectName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('/') {
            Some((namespace, name)) if !namespace.is_empty() && !name.is_empty() && !name.contains(['/', ':', ' ']) => {
                Ok(Self { namespace: namespace.into(), name: name.into() })
            }
            _ => Err("expected NAMESPACE/NAME, such as kube-system/kube-dns"),
        }
    }
}
