//! Where connections are made from, and what that node says of the way.

use std::{collections::HashSet, fmt, net::IpAddr, sync::Arc};

use anyhow::{Context, Result, anyhow, bail};
use kubernetes::pods::{self, Pod};
use model::{net::Family, text};
use remote::{Agents, Roster};
use smol_str::SmolStr;
use wire::protocol::{Request, locate};

use super::goal::Aim;
use crate::names::{Kind, Name};
use model::net::Protocol;

/// Of a workload. They are on as many nodes as can be.
const MAX_PODS: usize = 5;

#[derive(Debug)]
pub struct Source {
    pub node: SmolStr,
    /// `None` for the node itself.
    pub pod: Option<Pod>,
    /// The pod's or the node's.
    pub addresses: Vec<IpAddr>,
}

pub struct Sources {
    /// "pod front".
    pub name: String,
    pub all: Vec<Arc<Source>>,
    /// What was left out.
    pub limit: Option<String>,
}

impl Source {
    /// `None` unless it is on a node and has an address.
    pub fn of_pod(pod: Pod) -> Option<Self> {
        let (node, addresses) = (pod.node.clone()?, pod.addresses.clone());
        (!addresses.is_empty()).then_some(Self { node, pod: Some(pod), addresses })
    }

    /// What tells its network from its node's.
    pub fn pod_address(&self) -> Option<IpAddr> {
        self.pod.as_ref()?.own_address()
    }

    pub fn has_family(&self, family: Family) -> bool {
        self.addresses.is_empty() || self.addresses.iter().any(|ip| Family::of(*ip) == family)
    }

    /// Asks its node where `hosts` lead.
    pub async fn locate(&self, roster: &Roster, aim: &Aim) -> Result<locate::Answer> {
        let pod_uid = self.pod.as_ref().map(|pod| pod.uid.clone());
        let (hosts, port, is_for_dns) = (aim.hosts.clone(), aim.port, aim.protocol == Protocol::Udp);
        let question = locate::Question { pod_address: self.pod_address(), pod_uid, hosts, port, is_for_dns };
        let words = [locate::COMMAND.into(), serde_json::to_string(&question)?];
        let post = roster.posts.iter().find(|post| post.node == self.node).context("its node takes no part")?;
        let printed =
            remote::command::run_on(roster, post, &Request { protocols: vec![aim.protocol], ..Request::new() }, &words)
                .await;
        let printed = printed.map_err(|trouble| anyhow!(trouble.words(&self.node)))?;
        if let Some(error) = printed.error {
            bail!("cannot connect from {self}: {}", text::naming(&error, &self.node));
        }
        serde_json::from_str(&printed.output).with_context(|| format!("the answer of {} cannot be read", self.node))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pod {
            Some(pod) => pod.for_report().fmt(f),
            None => f.write_str(&self.node),
        }
    }
}

pub async fn find(agents: &Agents, name: &Name, namespace: &SmolStr) -> Result<Sources> {
    let (server, object) = (&agents.server, name.in_namespace(namespace));
    let one = |name, source| Sources { name, all: vec![Arc::new(source)], limit: None };
    match name.kind {
        Some(Kind::Node) => {
            let addresses = agents.post(&name.name)?.addresses.clone();
            Ok(one(name.name.to_string(), Source { node: name.name.clone(), pod: None, addresses }))
        }
        None | Some(Kind::Pod) => {
            let pod = server.pod(&object).await?;
            let lack = format!("pod {object} has no address to connect from; it is {}", pod.state);
            Ok(one(format!("pod {}", object.name), Source::of_pod(pod).context(lack)?))
        }
        Some(Kind::Workload(workload)) => {
            let labels = server.selector_of(workload, &object).await?;
            let listed = pods::list(&server.client, Some(&object.namespace), Some(&labels)).await;
            let listed =
                listed.map_err(|error| server.complaint(&error))?.into_iter().filter(|pod| !pod.is_terminating);
            let mut all: Vec<_> = listed.filter_map(Source::of_pod).map(Arc::new).collect();
            if all.is_empty() {
                bail!("{workload:?} {object} has no pod with an address to connect from");
            }
            // A pod that is not ready may be so for the very reason that is looked for.
            all.sort_by_key(|source| source.pod.as_ref().is_some_and(|pod| pod.is_ready));
            let (mut nodes, count) = (HashSet::new(), all.len());
            all.sort_by_cached_key(|source| !nodes.insert(source.node.clone()));
            all.truncate(MAX_PODS);
            let limit =
                (count > MAX_PODS).then(|| format!("only {MAX_PODS} of the {count} pods of {object} were tried"));
            Ok(Sources { name: format!("{workload:?} {}", object.name), all, limit })
        }
        Some(Kind::Service) => bail!("a Service makes no connections; start from a pod, a workload or a node"),
    }
}
