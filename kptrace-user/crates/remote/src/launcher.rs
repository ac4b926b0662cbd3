//! Starts agents: at first, on a node that joins, and again where one has ended.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use anyhow::Result;
use kubernetes::Client;
use smol_str::{SmolStr, format_smolstr};
use tokio::{
    runtime::{Builder, Handle},
    sync::mpsc,
    task::JoinSet,
    time::sleep,
};
use wire::protocol::{Order, Request};

use super::{
    link::{Event, Link},
    roster::{self, Post},
};

/// How often the agents' pods are listed again.
const RELIST: Duration = Duration::from_secs(5);

pub struct Launcher {
    /// What each new agent is asked for.
    pub request: Request,
    client: Client,
    namespace: String,
    keeps_text: bool,
    events: mpsc::Sender<(usize, Event)>,
    readers: Handle,
    /// Dropping them closes each agent's stdin.
    tasks: JoinSet<()>,
    run: u64,
    launches: usize,
}

impl Launcher {
    pub fn new(
        client: Client,
        namespace: String,
        request: Request,
        keeps_text: bool,
        events: mpsc::Sender<(usize, Event)>,
    ) -> Result<Self> {
        let (readers, run) = (start_readers(events.clone())?, RandomState::new().hash_one(()) >> 40);
        Ok(Self { request, client, namespace, keeps_text, events, readers, tasks: JoinSet::new(), run, launches: 0 })
    }

    pub fn launch(&mut self, index: usize, node: SmolStr, pod: String, orders: mpsc::Receiver<Order>, delay: Duration) {
        while self.tasks.try_join_next().is_some() {}
        // No two agents share the start of their attempts' ids, even on one node.
        let request =
            Request { node, run: format_smolstr!("{:06x}n{}", self.run, self.launches), ..self.request.clone() };
        self.launches += 1;
        let (client, namespace, events) = (self.client.clone(), self.namespace.clone(), self.events.clone());
        let link = Link { index, client, namespace, pod, request, keeps_text: self.keeps_text, events };
        let talking = async move {
            sleep(delay).await;
            link.run(orders).await;
        };
        self.tasks.spawn_on(talking, &self.readers);
    }

    pub fn end_all(&mut self) {
        self.tasks.abort_all();
    }

    /// The nodes that have a running pod, again and again. A listing that fails is left out.
    pub fn relist(&mut self) -> mpsc::Receiver<Vec<Post>> {
        let ((sender, listings), client, namespace) = (mpsc::channel(1), self.client.clone(), self.namespace.clone());
        let listing = async move {
            loop {
                sleep(RELIST).await;
                match roster::running(&client, &namespace).await {
                    Ok(posts) => _ = sender.send(posts).await,
                    Err(error) => log::info!("cannot list the agents' pods again: {error:#}"),
                }
            }
        };
        self.tasks.spawn_on(listing, &self.readers);
        listings
    }
}

/// Reading the agents is half of the work, so it has a thread of its own, which ends with the fleet.
fn start_readers(events: mpsc::Sender<(usize, Event)>) -> Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name("agents".into()).spawn(move || runtime.block_on(events.closed()))?;
    Ok(handle)
}
