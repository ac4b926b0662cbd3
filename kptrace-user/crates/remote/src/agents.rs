//! Decides where each node's agent runs: in the DaemonSet's pod, in a pod made for the occasion, or on this machine.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    net::IpAddr,
    path::PathBuf,
    thread,
};

use anyhow::{Result, bail};
use host::logging;
use kubernetes::{
    Server,
    api::{describe, is_forbidden},
    credentials::Credentials,
};
use model::{report::NodeProblem, text};
use output::job_control;
use smol_str::SmolStr;
use tokio::sync::oneshot;

use super::{
    AgentHost, Post, Roster, Trouble, manifest,
    on_demand::{self, OnDemand},
    roster,
};

const OFFER: &str = "With --launch, kptrace starts short-lived agents, and needs nothing installed";

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct AgentFlags {
    /// Start short-lived agent pods where no DaemonSet's pod runs, without asking
    #[arg(long)]
    pub launch: bool,
    /// For those pods, any image with a shell [default: busybox, or debian for a binary that is not static]
    #[arg(long, value_name = "IMAGE")]
    pub image: Option<String>,
    /// The kptrace to run in those pods, one for each architecture [default: this program]
    #[arg(long, value_name = "FILE")]
    pub agent_binary: Vec<PathBuf>,
    /// Where the agents' pods are [default: kptrace for the DaemonSet, kube-system for short-lived ones]
    #[arg(long, value_name = "NS", value_parser = manifest::namespace)]
    pub agent_namespace: Option<String>,
}

/// Whoever makes this must [dismiss](Self::dismiss) it, or its pods stay until their time is up.
pub struct Agents {
    pub server: Server,
    flags: AgentFlags,
    posts: BTreeMap<SmolStr, Post>,
    /// Why there is no DaemonSet to use, with what to do.
    absence: Option<String>,
    is_on_node: bool,
    on_demand: Option<OnDemand>,
}

impl Agents {
    pub async fn find(credentials: &Credentials, flags: AgentFlags) -> Result<Self> {
        let server = Server::find(credentials).await?;
        let namespace = flags.agent_namespace.as_deref().unwrap_or(manifest::NAMESPACE);
        let (pods, nodes) = tokio::join!(roster::pods(&server.client, namespace), roster::nodes(&server.client));
        let install = manifest::install_command(namespace);
        let absence = match &pods {
            Err(error) if is_forbidden(error) => Some(format!(
                "{}. Bind the role kptrace-user to this user, as docs/cluster.md shows. {OFFER}. If the DaemonSet is \
                 not installed, an administrator runs: {install}",
                describe(error.as_ref())
            )),
            Err(error) => return Err(server.complaint(error)),
            Ok(pods) if pods.is_empty() => Some(format!(
                "the namespace {namespace} has no pod of kptrace's DaemonSet. {OFFER}. Or build its image with \
                 `cargo xtask image`, and install it with: {install}"
            )),
            Ok(_) => None,
        };
        let nodes = nodes.unwrap_or_else(|error| {
            if absence.is_none() || flags.launch {
                log::warn!(
                    "cannot list the nodes, so one without an agent goes unnoticed: {}",
                    describe(error.as_ref())
                );
            }
            Vec::new()
        });
        let mut posts: BTreeMap<_, _> = nodes.into_iter().map(|post| (post.node.clone(), post)).collect();
        for Post { node, host, .. } in pods.into_iter().flatten() {
            let post = posts.entry(node.clone()).or_insert_with(|| Post::new(node));
            // During an update a node may have two.
            if post.host.is_err() {
                post.host = host.map_err(|trouble| trouble.on_node(post.is_unready));
            }
        }
        Ok(Self { server, flags, posts, absence, is_on_node: false, on_demand: None })
    }

    pub fn post(&self, node: &str) -> Result<&Post> {
        match self.posts.get(node) {
            Some(post) => Ok(post),
            None if self.posts.is_empty() => bail!("there is no node {node} that these credentials can list"),
            None => bail!("there is no node {node}; the cluster has {}", text::list(self.posts.keys())),
        }
    }

    pub fn node_at(&self, ip: IpAddr) -> Option<&SmolStr> {
        self.posts.values().find(|post| post.addresses.contains(&ip)).map(|post| &post.node)
    }

    /// Takes a node that an object has named, and that may not have been listed.
    pub fn expect(&mut self, node: &SmolStr) {
        self.posts.entry(node.clone()).or_insert_with(|| Post::new(node.clone()));
    }

    /// If this is root on that node, the node needs no pod, and no other is offered one.
    pub fn work_here_if_at(&mut self, node: &SmolStr, address: Option<IpAddr>) {
        self.expect(node);
        let is_here = |post: &&mut Post| post.addresses.iter().copied().chain(address).any(host::is_root_at);
        if let Some(post) = self.posts.get_mut(node).filter(is_here) {
            (post.host, self.is_on_node) = (Ok(AgentHost::ThisMachine), true);
        }
    }

    /// The nodes that are `wanted`, or all if none is, by name. It may ask the operator, and start pods.
    pub async fn roster(&mut self, wanted: &[SmolStr]) -> Result<Roster> {
        if let Some(absence) = self.absence.as_ref().filter(|_| !self.is_on_node && !self.flags.launch && !can_ask()) {
            bail!("{absence}");
        }
        wanted.iter().try_for_each(|node| self.post(node).map(drop))?;
        let chosen = |posts: &BTreeMap<SmolStr, Post>| -> Vec<Post> {
            posts.values().filter(|post| wanted.is_empty() || wanted.contains(&post.node)).cloned().collect()
        };
        let mut lacking = chosen(&self.posts);
        lacking.retain(|post| post.host.is_err() && post.system.is_some());
        let is_needed = self.absence.is_some() && !self.is_on_node;
        if !lacking.is_empty() && (self.flags.launch || is_needed) {
            self.launch(&lacking).await?;
        }
        let mut posts = chosen(&self.posts);
        if let Some(absence) = &self.absence {
            if posts.iter().all(|post| post.host.is_err()) && self.on_demand.is_none() {
                bail!("{absence}");
            }
            for post in posts.iter_mut().filter(|post| post.host.is_err() && self.on_demand.is_none()) {
                post.host =
                    Err(Trouble::new(NodeProblem::NoAgent, "no DaemonSet is installed, and --launch was not given"));
            }
        }
        let namespace = self.flags.agent_namespace.as_deref().unwrap_or(manifest::NAMESPACE);
        let daemon_set = self.absence.is_none().then(|| namespace.into());
        Ok(Roster { posts, client: self.server.client.clone(), daemon_set, takes_new_nodes: wanted.is_empty() })
    }

    async fn launch(&mut self, posts: &[Post]) -> Result<()> {
        let on_demand = match &mut self.on_demand {
            Some(on_demand) => {
                logging::say(&format!("also starting an agent on {}", text::list(posts.iter().map(|it| &it.node))));
                on_demand
            }
            None => {
                let plan = on_demand::Plan::new(&self.server.client, &self.flags, posts).await?;
                logging::say(&plan.words(posts));
                if !self.flags.launch && !agrees().await? {
                    bail!("nothing was created");
                }
                self.on_demand.insert(plan.begin().await?)
            }
        };
        for (node, pod) in on_demand.start(posts).await? {
            // One that has failed to start is not tried again.
            self.posts.entry(node).and_modify(|post| (post.host, post.system) = (pod.map(AgentHost::OnDemand), None));
        }
        Ok(())
    }

    /// Deletes the pods that were started.
    pub async fn dismiss(self) {
        if let Some(on_demand) = self.on_demand {
            on_demand.end().await;
        }
    }
}

fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal() && job_control::is_foreground_job()
}

/// A thread reads the answer, so that a signal can still end the wait.
async fn agrees() -> Result<bool> {
    let (sender, answer) = oneshot::channel();
    thread::Builder::new().name("question".into()).spawn(move || {
        eprint!("Start them? [y/N] ");
        let line = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
        sender.send(["y", "yes"].contains(&line.trim().to_lowercase().as_str()))
    })?;
    Ok(answer.await?)
}
