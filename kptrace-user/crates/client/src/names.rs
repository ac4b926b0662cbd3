//! Names as they are written for kubectl, and what `watch` selects by them.

use std::{fmt, str::FromStr};

use anyhow::{Context, Result, bail, ensure};
use kubernetes::{Server, Sources, lookup::Workload, pods};
use model::{
    facts::ObjectName,
    pod_selection::{End, PodQuery},
};
use smol_str::SmolStr;
use wire::protocol::Request;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Pod,
    Service,
    Node,
    Workload(Workload),
}

const KINDS: [(Kind, [&str; 2]); 8] = [
    (Kind::Pod, ["pod", "po"]),
    (Kind::Service, ["service", "svc"]),
    (Kind::Node, ["node", "no"]),
    (Kind::Workload(Workload::Deployment), ["deployment", "deploy"]),
    (Kind::Workload(Workload::StatefulSet), ["statefulset", "sts"]),
    (Kind::Workload(Workload::DaemonSet), ["daemonset", "ds"]),
    (Kind::Workload(Workload::ReplicaSet), ["replicaset", "rs"]),
    (Kind::Workload(Workload::Job), ["job", "job"]),
];

/// `NAME`, `KIND/NAME`, `NAMESPACE/NAME` or `KIND/NAMESPACE/NAME`.
#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    pub kind: Option<Kind>,
    pub namespace: Option<SmolStr>,
    pub name: SmolStr,
    /// The first of two words, which may be a namespace that is called as a kind is.
    first: Option<SmolStr>,
}

fn kind(word: &str) -> Option<Kind> {
    // `kubectl get -o name` prints the group too.
    let word = word.split('.').next()?.to_lowercase();
    let is_it = |[long, short]: &[&str; 2]| word == *short || word.strip_suffix('s').unwrap_or(&word) == *long;
    KINDS.iter().find(|(_, words)| is_it(words)).map(|(kind, _)| *kind)
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = |word: &&str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric())
                && word.chars().all(|next| next.is_ascii_alphanumeric() || "-._".contains(next))
        };
        let words: Vec<_> = text.split('/').collect();
        let (kind, namespace, name) = match words[..] {
            _ if !words.iter().all(is_name) => return Err("expected NAME, KIND/NAME or NAMESPACE/NAME".into()),
            [name] => (None, None, name),
            [first, name] => (kind(first), kind(first).is_none().then_some(first), name),
            [first, namespace, name] if kind(first).is_some() => (kind(first), Some(namespace), name),
            _ => return Err("expected NAME, KIND/NAME, NAMESPACE/NAME or KIND/NAMESPACE/NAME".into()),
        };
        let first = (words.len() == 2).then(|| words[0].into());
        Ok(Self { kind, namespace: namespace.map(Into::into), name: name.into(), first })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.first.as_ref().or(self.namespace.as_ref()).map_or(Ok(()), |first| write!(f, "{first}/"))?;
        f.write_str(&self.name)
    }
}

impl Name {
    pub fn in_namespace(&self, otherwise: &SmolStr) -> ObjectName {
        ObjectName { namespace: self.namespace.as_ref().unwrap_or(otherwise).clone(), name: self.name.clone() }
    }

    /// With its first word taken for a namespace.
    pub(crate) fn literally(&self) -> Option<ObjectName> {
        self.first.as_ref().map(|first| ObjectName { namespace: first.clone(), name: self.name.clone() })
    }
}

/// The flags of `watch` that select by name.
pub struct Named {
    pub namespace: Option<SmolStr>,
    pub services: Vec<Name>,
    pub from_pods: Vec<Name>,
    pub to_pods: Vec<Name>,
    pub labels: Option<String>,
}

impl Named {
    /// It asks the API server only about pods, and about `svc/NAME`.
    pub async fn select(&self, sources: &Sources) -> Result<Request> {
        let has_pods = self.from_pods.len() + self.to_pods.len() > 0 || self.labels.is_some();
        let is_whole_namespace = self.services.is_empty() && !has_pods;
        let mut request =
            Request { namespace: self.namespace.clone().filter(|_| is_whole_namespace), ..Request::new() };
        for service in &self.services {
            request.services.push(self.service(service, sources).await);
        }
        if has_pods {
            ensure!(!sources.no_api, "pods are followed through the API server, so --no-api cannot select them");
            let server = Server::find(&sources.credentials).await.context("cannot look for the selected pods")?;
            let namespace = self.default_namespace(sources).await;
            let from = self.from_pods.iter().map(|name| (End::Client, name));
            for (end, name) in from.chain(self.to_pods.iter().map(|name| (End::Server, name))) {
                request.pods.push(pods_named(&server, end, name, &namespace).await?);
            }
            if let Some(labels) = &self.labels {
                request.pods.push(self.pods_labelled(&server, labels).await?);
            }
        }
        Ok(request)
    }

    async fn default_namespace(&self, sources: &Sources) -> SmolStr {
        match &self.namespace {
            Some(namespace) => namespace.clone(),
            None => sources.credentials.namespace().await,
        }
    }

    /// `svc/db` is the Service db, unless a namespace called svc may have it.
    async fn service(&self, name: &Name, sources: &Sources) -> ObjectName {
        let is_absent = async |literal: &ObjectName| {
            let server = Server::find(&sources.credentials).await.ok().filter(|_| !sources.no_api)?;
            Some(!server.catalog(Some(&literal.namespace)).await.ok()?.services.contains_key(literal))
        };
        match name.literally() {
            Some(literal) if name.kind != Some(Kind::Service) => literal,
            Some(literal) if self.namespace.is_none() && is_absent(&literal).await != Some(true) => literal,
            _ => name.in_namespace(&self.default_namespace(sources).await),
        }
    }

    async fn pods_labelled(&self, server: &Server, labels: &str) -> Result<PodQuery> {
        let found = pods::list(&server.client, self.namespace.as_deref(), Some(labels)).await;
        let query =
            PodQuery { end: End::Either, namespace: self.namespace.clone(), name: None, labels: Some(labels.into()) };
        if found.map_err(|error| server.complaint(&error))?.iter().all(|pod| pod.own_address().is_none()) {
            log::warn!("no pod with an address of its own has the labels {labels} yet");
        }
        Ok(query)
    }
}

async fn pods_named(server: &Server, end: End, name: &Name, namespace: &SmolStr) -> Result<PodQuery> {
    let object = match name.kind {
        None | Some(Kind::Pod | Kind::Workload(_)) => name.in_namespace(namespace),
        Some(_) => name.literally().with_context(|| format!("{name} is no pod or workload"))?,
    };
    let namespace = Some(object.namespace.clone());
    if let Some(Kind::Workload(workload)) = name.kind {
        return Ok(PodQuery { end, namespace, name: None, labels: Some(server.selector_of(workload, &object).await?) });
    }
    if server.pod(&object).await?.is_host_network {
        bail!("pod {object} uses its node's network, so its connections look like the node's. Select them with --port");
    }
    Ok(PodQuery { end, namespace, name: Some(object.name), labels: None })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_kubectl_reads_them() {
        let read = |text: &str| text.parse::<Name>().map(|it| (it.kind, it.in_namespace(&"own".into()).to_string()));
        assert_eq!(read("front"), Ok((None, "own/front".into())));
        assert_eq!(read("shop/front"), Ok((None, "shop/front".into())));
        assert_eq!(read("pods/shop/front"), Ok((Some(Kind::Pod), "shop/front".into())));
        for text in ["deploy/front", "Deployment/front", "deployments.apps/front"] {
            assert_eq!(read(text), Ok((Some(Kind::Workload(Workload::Deployment)), "own/front".into())));
        }
        assert!(["", "pod/", "a/b/c", "pod/..", "a?b", "a b"].iter().all(|text| read(text).is_err()));
    }
}
