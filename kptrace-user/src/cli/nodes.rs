//! The flags that move a command from this machine to a cluster's nodes, and the commands behind them.

use std::{
    env,
    io::{self, Write},
    path::Path,
};

use anyhow::{Result, anyhow, ensure};
use host::evidence::Evidence;
use kubernetes::{Sources, credentials::Credentials};
use output::ignore_closed_pipe;
use remote::{AgentFlags, Agents, manifest};
use smol_str::SmolStr;
use wire::protocol::Request;

use super::signals::Signals;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Nodes {
    /// Use every node, through the API server
    #[arg(short = 'A', long, conflicts_with_all = ["file", "no_api"])]
    pub all_nodes: bool,
    #[command(flatten)]
    agents: AgentFlags,
}

/// The way to a cluster's nodes.
pub struct Reach {
    pub credentials: Credentials,
    pub flags: AgentFlags,
    /// Empty for all.
    pub nodes: Vec<SmolStr>,
}

impl Nodes {
    /// `None` if this machine is meant, which as a plugin of kubectl it never is.
    pub fn reach(&self, nodes: Vec<SmolStr>, sources: &Sources) -> Result<Option<Reach>> {
        if !self.all_nodes && nodes.is_empty() && !is_kubectl_plugin() {
            ensure!(!self.agents.launch, "--launch is for a cluster; add --node or --all-nodes");
            return Ok(None);
        }
        ensure!(sources.file.is_none() && !sources.no_api, "--services and --no-api are for a node, not for a cluster");
        Ok(Some(Reach { credentials: sources.credentials.clone(), flags: self.agents.clone(), nodes }))
    }
}

impl Reach {
    /// Deletes the pods that `work` has started, however it ends.
    pub async fn with_agents<T>(&self, work: impl AsyncFnOnce(&mut Agents) -> Result<T>) -> Result<T> {
        let mut agents = Agents::find(&self.credentials, self.flags.clone()).await?;
        let mut signals = Signals::catch()?;
        let result = tokio::select! {
            result = work(&mut agents) => result,
            () = signals.received() => Err(anyhow!("interrupted")),
        };
        agents.dismiss().await;
        result
    }
}

/// `request`, with what the agents may add to their nodes.
pub fn with_evidence(request: Request, evidence: &Evidence) -> Request {
    let (&Evidence { no_hooks, force_hooks, force_rule_trace, .. }, trace_rules) =
        (evidence, evidence.wants_rule_trace());
    Request { trace_rules, read_only: !trace_rules, no_hooks, force_hooks, force_rule_trace, ..request }
}

pub fn is_kubectl_plugin() -> bool {
    env::args_os().next().is_some_and(|program| Path::new(&program).ends_with("kubectl-kptrace"))
}

#[derive(clap::Args)]
#[command(after_help = "Install with: kptrace manifest --image IMAGE | kubectl apply -f -\n\
    `cargo xtask image` builds the image.")]
pub struct Manifest {
    /// Where the nodes find kptrace's image
    #[arg(long, value_name = "IMAGE", default_value = manifest::IMAGE)]
    image: String,
    /// A namespace for the agents alone
    #[arg(long, value_name = "NS", default_value = manifest::NAMESPACE, value_parser = manifest::namespace)]
    namespace: String,
}

impl Manifest {
    pub fn run(self) -> Result<()> {
        ignore_closed_pipe(io::stdout().write_all(manifest::render(&self.image, &self.namespace)?.as_bytes()))
    }
}

#[derive(clap::Args)]
pub struct Agent {
    /// What a client wants traced. Without it, wait and do nothing, as the DaemonSet's pods do
    pub request: Option<String>,
    /// A command to run for the client, in place of tracing
    #[arg(last = true, requires = "request")]
    pub command: Vec<String>,
    /// Wait only until no agent has run for a minute
    #[arg(long, conflicts_with = "request")]
    pub until_idle: bool,
}
