//! Starts agents: at first, on a node that joins, and again where one has ended.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::OnceLock,
    time::Duration,
};

use anyhow::Result;
use kubernetes::Client;
use model::net::Address;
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
    roster::{self, AgentHost, Post, Roster},
};

/// How often the agents' pods are listed again.
const RELIST: Duration = Duration::from_secs(5);

pub struct Launcher {
    /// What each new agent is asked for.
    pub request: Request,
    /// What is selected on single nodes.
    pub addresses: HashMap<SmolStr, Vec<Address>>,
    client: Client,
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
        request: Request,
        keeps_text: bool,
        events: mpsc::Sender<(usize, Event)>,
    ) -> Result<Self> {
        let (readers, run) = (readers()?, RandomState::new().hash_one(()) >> 40);
        Ok(Self {
            request,
            addresses: HashMap::new(),
            client,
            keeps_text,
            events,
            readers,
            tasks: JoinSet::new(),
            run,
            launches: 0,
        })
    }

    pub fn launch(
        &mut self,
        index: usize,
        node: SmolStr,
        host: AgentHost,
        orders: mpsc::Receiver<Order>,
        delay: Duration,
    ) {
        while self.tasks.try_join_next().is_some() {}
        let addresses = self.addresses.get(&node).cloned().unwrap_or_default();
        // No two agents share the start of their attempts' ids, even on one node.
        let run = format_smolstr!("{:06x}n{}", self.run, self.launches);
        let request = Request { node, run, addresses, ..self.request.clone() };
        self.launches += 1;
        let (client, events) = (self.client.clone(), self.events.clone());
        let link = Link { index, client, host, request, keeps_text: self.keeps_text, events };
        let talking = async move {
            sleep(delay).await;
            link.run(orders).await;
        };
        self.tasks.spawn_on(talking, &self.readers);
    }

    pub fn end_all(&mut self) {
        self.tasks.abort_all();
    }

    /// The agents' pods, again and again. A listing that fails is left out.
    pub fn relist(&mut self, Roster { mut posts, client, daemon_set, .. }: Roster) -> mpsc::Receiver<Vec<Post>> {
        let (sender, listings) = mpsc::channel(1);
        posts.retain(|post| matches!(post.host, Ok(AgentHost::OnDemand(_))));
        let listing = async move {
            loop {
                sleep(RELIST).await;
                let listed = match &daemon_set {
                    Some(namespace) => roster::pods(&client, namespace).await,
                    None => Ok(Vec::new()),
                };
                match listed {
                    Ok(listed) => _ = sender.send([listed, posts.clone()].concat()).await,
                    Err(error) => log::info!("cannot list the agents' pods again: {error:#}"),
                }
            }
        };
        self.tasks.spawn_on(listing, &self.readers);
        listings
    }
}

/// Reading the agents is half of the work, so it has a thread of its own. That lasts as long as the process, since the
/// connections that it opens are also used for other requests.
fn readers() -> Result<Handle> {
    static READERS: OnceLock<Handle> = OnceLock::new();
    if let Some(handle) = READERS.get() {
        return Ok(handle.clone());
    }
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name("agents".into()).spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(READERS.get_or_init(|| handle).clone())
}
