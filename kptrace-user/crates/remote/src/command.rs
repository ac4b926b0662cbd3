//! Runs a command that looks once and ends on each node, and brings back what it printed.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use kubernetes::Server;
use model::report::NodeProblem;
use smol_str::SmolStr;
use tokio::{sync::mpsc, time::timeout};
use wire::protocol::Request;

use super::{
    Reach, Trouble,
    link::{Event, Link},
    roster::{self, Post},
};

/// Each lists the cluster's Services, so the API server does not get them all at once.
const AT_ONCE: usize = 16;
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_MESSAGES: usize = 32;

#[derive(PartialEq)]
pub struct Printed {
    pub output: String,
    pub status: u8,
    /// The error with which it ended.
    pub error: Option<String>,
    /// The rest of its stderr.
    pub messages: Vec<String>,
}

/// By node. `words` start with the command's name.
pub async fn run(
    reach: &Reach,
    request: &Request,
    words: &[String],
) -> Result<Vec<(SmolStr, Result<Printed, Trouble>)>> {
    let server = Server::find(&reach.credentials).await?;
    let posts = roster::take(&server, &reach.namespace, &reach.nodes).await?;
    let on_node = async |Post { node, pod, .. }| {
        let (events, heard) = mpsc::channel(MAX_MESSAGES);
        let (client, namespace) = (server.client.clone(), reach.namespace.clone());
        let request = Request { node: node.clone(), ..request.clone() };
        let printed = match pod {
            Ok(pod) => {
                print(Link { index: 0, client, namespace, pod, request, keeps_text: false, events }, words, heard).await
            }
            Err(trouble) => Err(trouble),
        };
        (node, printed)
    };
    let mut printed: Vec<_> = stream::iter(posts).map(on_node).buffer_unordered(AT_ONCE).collect().await;
    printed.sort_by(|one, other| one.0.cmp(&other.0));
    Ok(printed)
}

async fn print(link: Link, words: &[String], mut heard: mpsc::Receiver<(usize, Event)>) -> Result<Printed, Trouble> {
    let (mut messages, mut more) = (Vec::new(), 0);
    let hearing = async {
        while let Some((_, Event::Warning(words))) = heard.recv().await {
            if messages.len() < MAX_MESSAGES { messages.push(words) } else { more += 1 }
        }
    };
    let (printed, ()) = tokio::join!(timeout(PATIENCE, link.print(words)), hearing);
    let late = |_| Err(Trouble::new(NodeProblem::Slow, format!("it has not finished in {} s", PATIENCE.as_secs())));
    messages.extend((more > 0).then(|| format!("and {more} more")));
    Ok(Printed { messages, ..printed.unwrap_or_else(late)? })
}
