//! Agents for a cluster that has none: pods of a stock image, which are sent this program through the API server.

mod binary;
mod lease;
mod permissions;
mod pod;
mod upload;

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, anyhow, bail};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use kubernetes::{
    Client,
    api::{describe, list},
};
use model::{facts::ObjectName, report::NodeProblem, text};
use smol_str::SmolStr;
use tokio::time::{Instant, sleep, timeout};

use self::{binary::Binary, lease::Lease};
use super::{AgentFlags, Post, Trouble};

/// Pod Security leaves it alone on nearly every cluster.
const NAMESPACE: &str = "kube-system";
const AT_ONCE: usize = 8;
const POLL: Duration = Duration::from_millis(150);
const DELETION: Duration = Duration::from_secs(5);

/// What would be created. Everything that can be checked before the operator is asked has been.
pub struct Plan {
    client: Client,
    namespace: String,
    image: String,
    binaries: Vec<Binary>,
}

pub struct OnDemand {
    plan: Plan,
    lease: Lease,
    pods: Vec<String>,
}

impl Plan {
    pub async fn new(client: &Client, flags: &AgentFlags, posts: &[Post]) -> Result<Self> {
        let namespace = flags.agent_namespace.as_deref().unwrap_or(NAMESPACE).to_owned();
        let binaries = binary::read_all(&flags.agent_binary)?;
        let fitting: Vec<_> = posts.iter().map(|post| binary::for_node(&binaries, post)).collect();
        if let (None, Some(Err(trouble))) = (fitting.iter().find(|it| it.is_ok()), fitting.first()) {
            bail!("{}", trouble.words(&posts[0].node));
        }
        permissions::require(client, &namespace).await?;
        let image = flags.image.clone().unwrap_or_else(|| binary::stock_image(&binaries).into());
        Ok(Self { client: client.clone(), namespace, image, binaries })
    }

    pub fn words(&self, posts: &[Post]) -> String {
        format!(
            "agents are needed on {}. Each is a privileged pod of the image {} in the namespace {}, and is sent this \
             program. They and the Job that owns them go when kptrace ends",
            text::list(posts.iter().map(|post| &post.node)),
            self.image,
            self.namespace
        )
    }

    pub async fn begin(self) -> Result<OnDemand> {
        let lease = Lease::take(&self.client, &self.namespace, &self.image).await;
        Ok(OnDemand { lease: lease.map_err(|error| self.refusal(&error))?, plan: self, pods: Vec::new() })
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    fn refusal(&self, error: &kube::Error) -> anyhow::Error {
        let (namespace, reason) = (&self.namespace, describe(error));
        match reason.split_once("violates PodSecurity ") {
            Some((_, violations)) => anyhow!(
                "Pod Security does not allow the agents in the namespace {namespace}. Give --agent-namespace one with \
                 the label pod-security.kubernetes.io/enforce=privileged. They violate {violations}"
            ),
            None => anyhow!("cannot create the agents in the namespace {namespace}: {reason}"),
        }
    }
}

impl OnDemand {
    /// Gives each node's pod once it has the program. Fails only if the cluster refuses to make pods.
    pub async fn start(&mut self, posts: &[Post]) -> Result<BTreeMap<SmolStr, Result<ObjectName, Trouble>>> {
        let (Self { plan, lease, pods }, mut results) = (self, BTreeMap::new());
        let (api, mut wanted) = (plan.pods(), Vec::new());
        for post in posts {
            match binary::for_node(&plan.binaries, post) {
                Ok(binary) => wanted.push((post, binary, pod::for_node(post, &plan.image, lease)?)),
                Err(trouble) => _ = results.insert(post.node.clone(), Err(trouble)),
            }
        }
        let create = async |(post, binary, pod)| (post, binary, api.create(&PostParams::default(), &pod).await);
        let (mut created, mut waiting) = (stream::iter(wanted).map(create).buffer_unordered(AT_ONCE), BTreeMap::new());
        while let Some((post, binary, pod)) = created.next().await {
            let name = pod.map_err(|error| plan.refusal(&error))?.name_any();
            pods.push(name.clone());
            waiting.insert(name, (&post.node, binary));
        }
        let (started, mut running) = (Instant::now(), Vec::new());
        while !waiting.is_empty() {
            sleep(POLL).await;
            let progress = |pod: Pod| Some((pod.name_any(), pod::progress(&pod, started.elapsed())));
            let listed = list(api.clone(), ListParams::default().labels(&lease.selector()), progress).await;
            let listed =
                listed.map_err(|error| anyhow!("cannot list the agents' pods: {}", describe(error.as_ref())))?;
            let mut listed = BTreeMap::from_iter(listed);
            for (name, (node, binary)) in std::mem::take(&mut waiting) {
                match listed.remove(&name).unwrap_or(Err(Trouble::new(NodeProblem::NoAgent, "its pod was deleted"))) {
                    Ok(true) => running.push((node, name, binary)),
                    Ok(false) => _ = waiting.insert(name, (node, binary)),
                    Err(trouble) => _ = results.insert(node.clone(), Err(trouble)),
                }
            }
        }
        let upload = async |(node, name, binary): (&SmolStr, String, &Binary)| {
            let sent = upload::send(&api, &name, &binary.gzipped.clone().await).await;
            (node.clone(), sent.map(|()| ObjectName { namespace: plan.namespace.as_str().into(), name: name.into() }))
        };
        results.extend(stream::iter(running).map(upload).buffer_unordered(AT_ONCE).collect::<Vec<_>>().await);
        Ok(results)
    }

    /// The pods are deleted one by one too, since the garbage collector may be what is broken.
    pub async fn end(self) {
        let (api, at_once) = (self.plan.pods(), DeleteParams::default());
        let pods =
            stream::iter(&self.pods).for_each_concurrent(AT_ONCE, async |name| _ = api.delete(name, &at_once).await);
        let ending = timeout(DELETION, async { tokio::join!(self.lease.give_up(), pods).0 });
        if !ending.await.is_ok_and(|deleted| deleted.is_ok()) {
            log::warn!("cannot delete the agents' pods now; they go by themselves within two minutes");
        }
    }
}
