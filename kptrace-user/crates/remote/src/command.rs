//! Runs a command that looks once and ends on each node, and brings back what it printed.

use std::time::Duration;

use futures::{StreamExt, stream};
use model::report::NodeProblem;
use smol_str::SmolStr;
use tokio::{sync::mpsc, time::timeout};
use wire::protocol::Request;

use super::{
    Post, Roster, Trouble,
    link::{Event, Link},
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
pub async fn run(roster: &Roster, request: &Request, words: &[String]) -> Vec<(SmolStr, Result<Printed, Trouble>)> {
    let on_node = async |post: &Post| (post.node.clone(), run_on(roster, post, request, words).await);
    let mut printed: Vec<_> = stream::iter(&roster.posts).map(on_node).buffer_unordered(AT_ONCE).collect().await;
    printed.sort_by(|one, other| one.0.cmp(&other.0));
    printed
}

pub async fn run_on(roster: &Roster, post: &Post, request: &Request, words: &[String]) -> Result<Printed, Trouble> {
    let ((events, heard), client) = (mpsc::channel(MAX_MESSAGES), roster.client.clone());
    let (host, request) = (post.host.clone()?, Request { node: post.node.clone(), ..request.clone() });
    print(Link { index: 0, client, host, request, keeps_text: false, events }, words, heard).await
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
