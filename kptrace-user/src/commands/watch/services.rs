//! The thread that follows the cluster: it answers questions about Services, and keeps the
//! selection in step with them.

use std::{cell::RefCell, io, net::IpAddr, thread, time::Duration};

use anyhow::Result;
use kubernetes::{
    Catalog, Knowledge, Server, Sources,
    api::{self, Membership, News},
};
use linux::{netlink::Socket, node, rulebook::Rulebook};
use model::{
    facts::{Fact, Need, rules::ProxyEntry},
    input::Input,
    net::Family,
};
use tokio::{
    sync::{Notify, mpsc},
    time::{sleep, timeout},
};

use super::{
    Event, Events,
    backlog::Backlog,
    selection::{Known, Selected, Selection},
};

/// How long a server may say nothing before it is called slow, and how long its listing may take.
const FIRST_WORD: Duration = Duration::from_millis(800);
const LISTING: Duration = Duration::from_secs(5);
const RESELECT: Duration = Duration::from_millis(50);
const REREAD_RULES: Duration = Duration::from_secs(5);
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
}

async fn run(sources: &Sources, selection: &Selection, needs: mpsc::Receiver<Need>, events: &Events) -> Result<()> {
    let (server, file) = sources.open().await?;
    let knowledge = Knowledge { file, is_awaited: server.is_some(), is_changed: true, ..Knowledge::default() };
    let words = server.as_ref().map_or(knowledge.fallback().into(), |server| format!("the API server {}", server.url));
    let follower =
        Follower { server, knowledge: knowledge.into(), backlog: RefCell::default(), events, changed: Notify::new() };
    follower.send(Event::Source(words)).await;
    tokio::select! {
        () = follower.follow_forever() => Ok(()),
        () = follower.answer_all(needs) => Ok(()),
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
        if let Some(server) = &self.server {
            let (mut backoff, mut is_lost) = (RESELECT, false);
            while let Some(error) = self.follow(server, &mut is_lost).await {
                let was_live = self.knowledge.borrow().is_live;
                self.update(|knowledge| (knowledge.is_live, knowledge.filling) = (false, None));
                if !api::is_expired(&error) {
                    self.lose(server, &api::describe(error.as_ref()), &mut is_lost).await;
                }
                backoff = if was_live { RESELECT * 5 } else { (backoff * 2).min(MAX_BACKOFF) };
                sleep(backoff).await;
            }
        }
        std::future::pending().await
    }

    async fn lose(&self, server: &Server, reason: &str, is_lost: &mut bool) {
        self.update(|knowledge| knowledge.is_awaited = false);
        if !std::mem::replace(is_lost, true) {
            let fallback = self.knowledge.borrow().fallback();
            let reason = format!("cannot use the API server {}: {reason}. Services come from {fallback}", server.url);
            self.announce(Input::ApiLost(reason)).await;
        }
    }

    /// Returns what ended it, or `None` if the server is another cluster's.
    async fn follow(&self, server: &Server, is_lost: &mut bool) -> Option<anyhow::Error> {
        self.knowledge.borrow_mut().filling = Some(Catalog::default());
        let (listed, lack) = (Notify::new(), RefCell::new(None));
        let following = api::follow(&server.client, |news| match news {
            News::Change(change) => self.update(|knowledge| {
                knowledge.filling.as_mut().or(knowledge.api.as_mut()).map(change).unwrap_or_default()
            }),
            News::Complete { without_endpoints } => {
                lack.replace(without_endpoints);
                listed.notify_one();
            }
        });
        let supervising = async {
            let mut ready = std::pin::pin!(async { tokio::join!(membership(server), listed.notified()).0 });
            let is_listing =
                || self.knowledge.borrow().filling.as_ref().is_some_and(|catalog| !catalog.services.is_empty());
            let mut membership = timeout(FIRST_WORD, &mut ready).await.ok();
            if membership.is_none() && is_listing() {
                membership = timeout(LISTING, &mut ready).await.ok();
            }
            if membership.is_none() && self.knowledge.borrow().is_awaited {
                self.lose(server, "it is slow to answer", is_lost).await;
            }
            let node = match if let Some(membership) = membership { membership } else { ready.await } {
                Membership::Node(name) => Some(name),
                Membership::Unknown => None,
                Membership::Stranger => {
                    self.update(|knowledge| {
                        (knowledge.wrong_cluster, knowledge.api, knowledge.filling) =
                            (Some(server.url.clone()), None, None)
                    });
                    return self
                        .lose(
                            server,
                            "none of its Nodes has this node's addresses, so it is another cluster's",
                            &mut false,
                        )
                        .await;
                }
            };
            self.update(|knowledge| {
                (knowledge.api, knowledge.node, knowledge.is_live, knowledge.is_awaited) =
                    (knowledge.filling.take(), node, true, false)
            });
            if let Some(reason) = lack.take() {
                log::warn!("cannot read endpoints from the API server, so pods go unnamed: {reason}");
            }
            if std::mem::take(is_lost) {
                self.announce(Input::ApiBack).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            error = following => Some(error),
            () = supervising => None,
        }
    }

    async fn until(&self, is_so: impl Fn(&Knowledge) -> bool) {
        while !is_so(&self.knowledge.borrow()) {
            self.changed.notified().await;
        }
    }

    async fn keep_selected(&self, selection: &Selection) -> Result<()> {
        if !selection.follows_services() {
            return std::future::pending().await;
        }
        let mut last = None;
        loop {
            self.until(|knowledge| !knowledge.is_awaited).await;
            let has_catalog = self.knowledge.borrow().catalog().is_some();
            let entries = if has_catalog { Vec::new() } else { tokio::task::spawn_blocking(proxy_entries).await? };
            let destinations = {
                let mut knowledge = self.knowledge.borrow_mut();
                knowledge.is_changed = false;
                let known = knowledge.catalog().map_or(Known::Rules(&entries), |(catalog, _)| Known::Catalog {
                    catalog,
                    is_live: knowledge.is_live,
                });
                if last.is_none() {
                    selection.check(&known)?;
                }
                Selected { asked: selection.destinations(&known), onward: selection.onward(&known) }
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
            self.until(|knowledge| !knowledge.is_awaited).await;
            std::iter::from_fn(|| needs.try_recv().ok()).for_each(|need| backlog().add(need));
            let now = host::now();
            let next = backlog().next();
            match next {
                Some((query, due)) if due <= now => {
                    backlog().take(&query, now);
                    let mut fact = Fact { query, read_at: now, answer: None };
                    backlog().rest(&fact, host::now().since(now));
                    fact.answer = self.knowledge.borrow().answer(&fact.query.topic);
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
    match node::links::addresses(&mut Socket::new()) {
        Ok(addresses) => {
            api::membership(
                &server.client,
                &host::name(),
                &addresses.iter().map(|(_, address)| address.addr()).collect::<Vec<IpAddr>>(),
            )
            .await
        }
        Err(_) => Membership::Unknown,
    }
}

fn proxy_entries() -> Vec<ProxyEntry> {
    let mut rules = Rulebook::default();
    let proxies = Family::BOTH
        .into_iter()
        .flat_map(|family| rules.proxies(family).inspect_err(|error| log::info!("{error}")).unwrap_or_default());
    proxies.flat_map(|proxy| proxy.entries.clone()).collect()
}
