//! The flags that move a command from this machine to a cluster's nodes, and the commands behind them.

use std::{
    env,
    io::{self, Write},
    path::Path,
};

use anyhow::{Result, ensure};
use kubernetes::Sources;
use output::ignore_closed_pipe;
use remote::{Reach, manifest};
use smol_str::SmolStr;

use super::signals::Signals;
use crate::commands::agent;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Nodes {
    /// Use every node, through the API server and kptrace's DaemonSet
    #[arg(short = 'A', long, conflicts_with_all = ["file", "no_api"])]
    pub all_nodes: bool,
    /// Where the DaemonSet is
    #[arg(long, value_name = "NS", default_value = manifest::NAMESPACE, value_parser = manifest::namespace)]
    agent_namespace: String,
}

impl Nodes {
    /// `None` if this machine is meant, which as a plugin of kubectl it never is.
    pub fn reach(self, nodes: Vec<SmolStr>, sources: &Sources) -> Result<Option<Reach>> {
        if !self.all_nodes && nodes.is_empty() && !is_kubectl_plugin() {
            return Ok(None);
        }
        ensure!(sources.file.is_none() && !sources.no_api, "--services and --no-api are for a node, not for a cluster");
        Ok(Some(Reach { credentials: sources.credentials.clone(), namespace: self.agent_namespace, nodes }))
    }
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
    request: Option<String>,
    /// A command to run for the client, in place of tracing
    #[arg(last = true, requires = "request")]
    command: Vec<String>,
}

impl Agent {
    /// The command line that the client wants run, if it wants no trace.
    pub fn prepare_command(&self) -> Result<Option<Vec<String>>> {
        let Some(request) = self.request.as_ref().filter(|_| !self.command.is_empty()) else { return Ok(None) };
        agent::prepare_command(request)?;
        Ok(Some([&["kptrace".into()], &self.command[..]].concat()))
    }

    pub async fn run(self) -> Result<()> {
        let mut signals = Signals::catch()?;
        match self.request {
            Some(request) => agent::run(&request, signals.received()).await,
            None => {
                signals.received().await;
                Ok(())
            }
        }
    }
}
