//! The thread that follows the cluster: it answers questions about Services, and keeps the
//! selection in step with them.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    io,
    net::IpAddr,
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use futures::future::select_all;
use kubernetes::{
    Knowledge, Server, Sources,
    api::{self, Membership},
    follow::{self, Interruption, News, Versions},
};
use linux::{netlink::Socket, node, rulebook::Rulebook};
use model::{
    facts::{Fact, Need, rules::ProxyEntry},
    input::Input,
    net::{Family, Protocol},
};
use tokio::{
    sync::{Notify, mpsc},
    task,
    time::{sleep, timeout},
};

use super::{
    Event, Events,
    backlog::Backlog,
    selection::{Known, Selection},
};

/// How long a server may say nothing before it is called slow, and how long its listing may take.
const FIRST_WORD: Duration = Duration::from_millis(800);
const LISTING: Duration = Duration::from_secs(5);
const RESELECT: Duration = Duration::from_millis(50);
const REREAD_RULES: Duration = Duration::from_secs(5);
/// While the server seems to be another cluster's. Its Nodes are also read again when an address changes.
const REREAD_ADDRESSES: Duration = Duration::from_secs(1);
const REREAD_NODES: Duration = Duration::from_secs(60);
const MAX_CHANGES_BEFORE_ANSWER: usize = 256;
const MAX_BACKOFF: Duration = Duration::from_secs(8);

pub fn start(sources: Sources, selection: Selection, events: Events) -> io::Result<mpsc::Sender<Need>> {
    let (sender, needs) = mpsc::channel(8192);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    thread::Builder::new().name("kubernetes".into()).spawn(move || {
        if let Err(error) = runtime.block_on(run(&sources, &selection, needs, &events)) {
            let _ = events.blocking_send(Event::Failed(error));
        }
    })?;
    Ok(sender)
}

struct Follower<'a> {
    server: Option<Server>,
    knowledge: RefCell<Knowledge>,
    backlog: RefCell<Backlog>,
    events: &'a Events,
    /// Wakes whatever waits for the knowledge to change.
    changed: Notify,
    /// Whether the loss of the API server has been announced.
    is_lost: Cell<bool>,
    /// The addresses of each of the selection's queries for pods, once they are known.
    pods: RefCell<Vec<Option<BTreeSet<IpAddr>>>>,
}

async fn run(sources: &Sources, selection: &Selection, needs: mpsc::Receiver<Need>, events: &Events) -> Result<()> {
    let (server, file) = sources.open().await?;
    let knowledge = Knowledge {
        file,
        preferred: selection.services.clone(),
        is_awaited: server.is_some(),
        is_changed: true,
        ..Knowledge::default()
    };
    let words = server.as_ref().map_or(knowledge.fallback().into(), |server| format!("the API server {}", server.url));
    let follower = Follower {
        server,
        knowledge: knowledge.into(),
        backlog: RefCell::default(),
        events,
        changed: Notify::new(),
        is_lost: Cell::new(false),
        pods: vec![None; selection.pods.len()].into(),
    };
    follower.send(Event::Source(words)).await;
    tokio::select! {
        () = follower.follow_forever() => Ok(()),
        () = follower.answer_all(needs) => Ok(()),
        error = follower.follow_pods(selection), if !selection.pods.is_empty() => Err(error),
        result = follower.keep_selected(selection) => result,
    }
}

impl Follower<'_> {
    async fn send(&self, event: Event) {
        // The receiver goes only when kptrace ends.
        let _ = self.events.send(event).await;
    }

    /// The engine forgets what the cluster said when its source changes, so it must be answered anew.
    async fn announce(&self, change: Input) {
        self.backlog.borrow_mut().forget_answers();
        self.send(Event::Input(change)).await;
    }

    fn update(&self, change: impl FnOnce(&mut Knowledge)) {
        let mut knowledge = self.knowledge.borrow_mut();
        change(&mut knowledge);
        knowledge.is_changed = true;
        self.changed.notify_waiters();
    }

    async fn follow_forever(&self) {
        let Some(server) = &self.server else { return std::future::pending().await };
        let (mut backoff, mut versions) = (RESELECT, None);
        loop {
            let interruption = match &mut versions {
                Some(versions) => self.watch(server, versions).await,
                None => match self.list(server).await {
                    Ok(listed) => {
                        versions = listed;
                        continue;
                    }
                    Err(error) => Interruption::Broken(error.to_string()),
                },
            };
            let was_live = self.knowledge.borrow().is_live;
            self.update(|knowledge| knowledge.is_live = false);
            match interruption {
                Interruption::Broken(reason) => self.lose(server, &reason).await,
                Interruption::Expired => versions = None,
            }
            backoff = if was_live { RESELECT * 5 } else { (backoff * 2).min(MAX_BACKOFF) };
            sleep(backoff).await;
        }
    }

    async fn follow_pods(&self, selection: &Selection) -> anyhow::Error {
        let Some(server) = &self.server else { return anyhow!("pods can be selected only through the API server") };
        let follow = |(index, query)| {
            Box::pin(kubernetes::pods::follow(&server.client, query, move |addresses| {
                if self.pods.borrow().get(index) != Some(&Some(addresses.clone())) {
                    self.update(|_| self.pods.borrow_mut()[index] = Some(addresses));
                }
            }))
        };
        select_all(selection.pods.iter().enumerate().map(follow)).await.0
    }

    async fn lose(&self, server: &Server, reason: &str) {
        self.update(|knowledge| knowledge.is_awaited = false);
        if !self.is_lost.replace(true) {
            let fallback = self.knowledge.borrow().fallback();
            let reason = format!("cannot use the API server {}: {reason}. Services come from {fallback}", server.url);
            self.announce(Input::ApiLost(reason)).await;
        }
    }

    async fn regain(&self) {
        self.update(|knowledge| (knowledge.is_live, knowledge.is_awaited) = (true, false));
        if self.is_lost.take() {
            self.announce(Input::ApiBack).await;
        }
    }

    /// `None` if the server seemed to be another cluster's, and no longer does.
    async fn list(&self, server: &Server) -> Result<Option<Versions>> {
        let (has_begun, known_node) = (Cell::new(false), self.knowledge.borrow().node.clone());
        // A node does not change its cluster, even if it changes its address.
        let membership = async {
            let asked = timeout(REREAD_NODES, membership(server));
            Ok(if let Some(name) = known_node {
                Membership::Node(name)
            } else {
                asked.await.unwrap_or(Membership::Unknown)
            })
        };
        let mut ready =
            std::pin::pin!(async { tokio::try_join!(membership, follow::list(&server.client, &has_begun)) });
        let mut answer = timeout(FIRST_WORD, &mut ready).await.ok();
        if answer.is_none() && has_begun.get() {
            answer = timeout(LISTING, &mut ready).await.ok();
        }
        if answer.is_none() && self.knowledge.borrow().is_awaited {
            self.lose(server, "it is slow to answer").await;
        }
        let (membership, listing) = if let Some(answer) = answer { answer } else { ready.await }?;
        let node = match membership {
            Membership::Node(name) => Some(name),
            Membership::Unknown => None,
            Membership::Stranger => {
                drop(listing);
                self.wait_while_stranger(server).await;
                return Ok(None);
            }
        };
        self.update(|knowledge| {
            (knowledge.api, knowledge.node, knowledge.wrong_cluster) = (Some(listing.catalog), node, None)
        });
        if let Some(reason) = listing.without_endpoints {
            log::warn!("cannot read endpoints from the API server, so pods go unnamed: {reason}");
        }
        self.regain().await;
        Ok(Some(listing.versions))
    }

    /// The node's address may only be away for a moment, or its Node may be behind.
    async fn wait_while_stranger(&self, server: &Server) {
        self.update(|knowledge| (knowledge.wrong_cluster, knowledge.api) = (Some(server.url.clone()), None));
        // This is news even if the server was slow before.
        self.is_lost.set(false);
        self.lose(server, "none of its Nodes has this node's addresses, so it is another cluster's").await;
        loop {
            sleep(REREAD_ADDRESSES).await;
            let addresses = own_addresses();
            // A connection from an address that has gone never answers.
            match timeout(LISTING, membership(server)).await {
                Ok(Membership::Node(_)) => return,
                Ok(Membership::Stranger) => _ = timeout(REREAD_NODES, wait_for_change(addresses)).await,
                Ok(Membership::Unknown) => sleep(MAX_BACKOFF).await,
                Err(_) => {}
            }
        }
    }

    async fn watch(&self, server: &Server, versions: &mut Versions) -> Interruption {
        let accepted = Notify::new();
        let watching = follow::watch(&server.client, versions, |news| match news {
            News::Change(change) => self.update(|knowledge| knowledge.api.as_mut().map(change).unwrap_or_default()),
            News::Watching => accepted.notify_one(),
        });
        let regaining = async {
            accepted.notified().await;
            self.regain().await;
            std::future::pending().await
        };
        tokio::select! {
            interruption = watching => interruption,
            never = regaining => never,
        }
    }

    async fn until(&self, is_so: impl Fn(&Knowledge) -> bool) {
        while !is_so(&self.knowledge.borrow()) {
            self.changed.notified().await;
        }
    }

    /// Lets the watches take in the changes that have already arrived. After a stall, those come with the packets that
    /// they explain, and an answer without them would pass for what held at that time.
    async fn catch_up(&self) {
        // Each turn polls the sockets, and moves data by one task on its way from there to the watch.
        let stays_quiet = async || {
            for _ in 0..4 {
                task::yield_now().await;
            }
        };
        for _ in 0..MAX_CHANGES_BEFORE_ANSWER {
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                () = stays_quiet() => return,
            }
        }
    }

    async fn keep_selected(&self, selection: &Selection) -> Result<()> {
        if !selection.follows_services() {
            return std::future::pending().await;
        }
        let (mut last, protocols) = (None, selection.declared_protocols());
        loop {
            self.until(|knowledge| !knowledge.is_awaited && self.pods.borrow().iter().all(Option::is_some)).await;
            let has_catalog = self.knowledge.borrow().catalog().is_some();
            let entries =
                if has_catalog { Vec::new() } else { task::spawn_blocking(|| proxy_entries(protocols)).await? };
            let destinations = {
                let mut knowledge = self.knowledge.borrow_mut();
                knowledge.is_changed = false;
                let node = &knowledge.node.clone().unwrap_or_else(host::name);
                let known = knowledge.catalog().map_or(Known::Rules(&entries), |(catalog, _)| Known::Catalog {
                    catalog,
                    is_live: knowledge.is_live,
                    node,
                });
                if last.is_none() {
                    selection.check(&known)?;
                }
                selection.resolve(&known, &Vec::from_iter(self.pods.borrow().iter().flatten().cloned()))
            };
            if last.as_ref() != Some(&destinations) {
                self.send(Event::Selected(last.insert(destinations).clone())).await;
            }
            sleep(RESELECT).await;
            let _ =
                timeout(REREAD_RULES, self.until(|knowledge| knowledge.is_changed && knowledge.catalog().is_some()))
                    .await;
        }
    }

    async fn answer_all(&self, mut needs: mpsc::Receiver<Need>) {
        let backlog = || self.backlog.borrow_mut();
        loop {
            self.catch_up().await;
            self.until(|knowledge| !knowledge.is_awaited).await;
            std::iter::from_fn(|| needs.try_recv().ok()).for_each(|need| backlog().add(need));
            let now = host::now();
            let next = backlog().next();
            match next {
                Some((query, due)) if due <= now => {
                    backlog().take(&query, now);
                    let mut fact = Fact { query, read_at: now, answer: None };
                    backlog().rest(&fact, host::now().since(now));
                    fact.answer = self.knowledge.borrow().answer(fact.query.protocol, &fact.query.topic);
                    self.complete(fact).await;
                }
                next => match timeout(next.map_or(REREAD_RULES, |(_, due)| due.since(now)), needs.recv()).await {
                    Ok(Some(need)) => backlog().add(need),
                    Ok(None) => return,
                    Err(_) => {}
                },
            }
        }
    }

    /// Asks the API server for what is not in memory.
    async fn complete(&self, mut fact: Fact) {
        let server = self.server.as_ref().filter(|_| fact.answer.is_none() && self.knowledge.borrow().is_live);
        let Some(client) = server.map(|server| server.client.clone()) else {
            return self.send(Event::Fact(fact)).await;
        };
        let (events, asking) =
            (self.events.clone(), self.knowledge.borrow().ask_server(client, fact.query.topic.clone()));
        tokio::spawn(async move {
            fact.answer = asking.await;
            let _ = events.send(Event::Fact(fact)).await;
        });
    }
}

async fn membership(server: &Server) -> Membership {
    match own_addresses() {
        Some(addresses) => api::membership(&server.client, &host::name(), &addresses).await,
        None => Membership::Unknown,
    }
}

async fn wait_for_change(addresses: Option<Vec<IpAddr>>) {
    while own_addresses() == addresses {
        sleep(REREAD_ADDRESSES).await;
    }
}

fn own_addresses() -> Option<Vec<IpAddr>> {
    let addresses = node::links::addresses(&mut Socket::new()).ok()?;
    // Each pod's device brings a link-local address.
    Some(addresses.iter().map(|(_, address)| address.addr()).filter(|ip| !model::net::is_link_local(*ip)).collect())
}

fn proxy_entries(protocols: &[Protocol]) -> Vec<ProxyEntry> {
    let mut rules = Rulebook::default();
    let kinds = protocols.iter().flat_map(|protocol| Family::BOTH.map(|family| (*protocol, family)));
    let proxies = kinds.flat_map(|(protocol, family)| {
        rules.proxies(protocol, family).inspect_err(|error| log::info!("{error}")).unwrap_or_default()
    });
    proxies.flat_map(|proxy| proxy.entries.clone()).collect()
}
