//! The client's side of a cluster's trace: starts an agent on each node, and merges what they say.
//!
//! Kubernetes carries everything, so it also does the authentication and the audit. A node that
//! cannot take part is named, and the others go on.
//!
//! This crate is internal to kptrace, and may change in any release.

mod link;
pub mod manifest;
mod member;
mod roster;

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use anyhow::{Result, bail};
use engine::merge::{Merge, Timing};
use jiff::Timestamp;
use kube::Api;
use kubernetes::{Server, credentials::Credentials};
use model::{
    report::{Loss, NodeProblem, Record, Status, StatusEvent},
    text,
    time::Moment,
};
use recording::ClusterRecorder;
use smol_str::{SmolStr, format_smolstr};
use tokio::{
    runtime::{Builder, Handle},
    sync::mpsc,
    task::JoinSet,
    time::{Interval, MissedTickBehavior, interval, sleep},
};
use wire::protocol::{Message, Order, Request};

use self::link::{Event, Link};

pub use member::{Member, Trouble};

const TICK: Duration = Duration::from_millis(100);
const PING: Duration = Duration::from_millis(500);
/// Between two execs, so that the API server does not get them all at once.
const STAGGER: Duration = Duration::from_millis(5);
/// After a stop, how long agents may take over their last words.
const LAST_WORDS: Duration = Duration::from_secs(6);
const QUEUE: usize = 256;
/// A warning that every node has is shown for so many.
const ECHOES: usize = 3;
const MAX_WARNINGS: usize = 256;

/// Where the agents are.
pub struct Reach {
    pub credentials: Credentials,
    pub namespace: String,
    /// Empty for all.
    pub nodes: Vec<SmolStr>,
}

pub struct Fleet {
    pub members: Vec<Member>,
    pub merge: Merge,
    /// What members have said that is not for the merge, for the caller to take.
    pub answers: Vec<(usize, Message)>,
    recorder: Option<ClusterRecorder>,
    events: mpsc::Receiver<(usize, Event)>,
    /// Dropping them closes each agent's stdin.
    links: JoinSet<()>,
    ticks: Interval,
    next_ping: Moment,
    stopped_at: Option<Moment>,
    warnings: HashMap<String, usize>,
}

impl Fleet {
    /// Returns once the first agent is tracing, and fails if none can.
    pub async fn start(reach: &Reach, mut request: Request, mut recorder: Option<ClusterRecorder>) -> Result<Self> {
        let server = Server::find(&reach.credentials).await?;
        let posts = roster::take(&server, &reach.namespace, &reach.nodes).await?;
        host::allow_many_descriptors();
        request.is_among_others = posts.len() > 1;
        recorder.iter_mut().for_each(|recorder| recorder.begin(posts.iter().map(|post| post.node.clone()).collect()));
        let (sender, events) = mpsc::channel(QUEUE);
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let merge = Merge::new(posts.iter().map(|post| (post.node.clone(), Timing::Measured)));
        let (members, answers, links, next_ping, stopped_at, warnings) = Default::default();
        let mut fleet =
            Self { members, merge, answers, recorder, events, links, ticks, next_ping, stopped_at, warnings };
        let readers = start_readers(sender.clone())?;
        let run = RandomState::new().hash_one(()) >> 40;
        for (index, post) in posts.into_iter().enumerate() {
            let delay = STAGGER * index as u32;
            let (member, orders) = Member::new(post.node.clone(), post.is_unready, host::now() + delay);
            fleet.members.push(member);
            match post.pod {
                Err(trouble) => fleet.lose(index, trouble),
                Ok(pod) => {
                    let pods = Api::namespaced(server.client.clone(), &reach.namespace);
                    let request =
                        Request { node: post.node, run: format_smolstr!("{run:06x}n{index}"), ..request.clone() };
                    let link = Link {
                        index,
                        pods,
                        pod,
                        request,
                        keeps_text: fleet.recorder.is_some(),
                        events: sender.clone(),
                    };
                    let talking = async move {
                        sleep(delay).await;
                        link.run(orders).await;
                    };
                    fleet.links.spawn_on(talking, &readers);
                }
            }
        }
        while !fleet.has_begun() {
            if fleet.has_ended() {
                bail!("no node can be traced: {}", fleet.troubles());
            }
            fleet.step().await;
        }
        Ok(fleet)
    }

    /// Handles what comes next. It may be cancelled.
    pub async fn step(&mut self) {
        tokio::select! {
            Some((index, event)) = self.events.recv() => {
                self.handle(index, event);
                for _ in 0..QUEUE {
                    let Ok((index, event)) = self.events.try_recv() else { break };
                    self.handle(index, event);
                }
            }
            _ = self.ticks.tick() => self.tick(),
        }
    }

    fn has_begun(&self) -> bool {
        self.members.iter().any(|member| member.setup.is_some())
    }

    /// Whether each node is tracing, or has been named for not doing so.
    pub fn is_ready(&self) -> bool {
        self.members.iter().all(|member| member.is_ready() || member.trouble.is_some())
    }

    pub fn is_stopping(&self) -> bool {
        self.stopped_at.is_some()
    }

    pub fn has_ended(&self) -> bool {
        self.members.iter().all(|member| member.has_ended)
    }

    /// Asks the agents for their last words.
    pub fn stop(&mut self) {
        let now = host::now();
        self.stopped_at.get_or_insert(now);
        for member in &self.members {
            member.order(Order::Ping(now));
            member.order(Order::Stop {});
        }
    }

    /// The nodes that have trouble, grouped by it.
    pub fn troubles(&self) -> String {
        let mut groups: Vec<(&str, Vec<&SmolStr>)> = Vec::new();
        for (node, trouble) in self.members.iter().filter_map(|it| Some((&it.node, it.trouble.as_ref()?))) {
            match groups.iter_mut().find(|(reason, _)| *reason == trouble.reason) {
                Some((_, nodes)) => nodes.push(node),
                None => groups.push((&trouble.reason, vec![node])),
            }
        }
        let shown = groups.iter().take(ECHOES).map(|(reason, nodes)| format!("{}: {reason}", text::list(nodes)));
        let rest = (groups.len() > ECHOES).then(|| "and others for other reasons".into());
        shown.chain(rest).collect::<Vec<_>>().join("; ")
    }

    /// Ends the agents that are left. Gives the last records, and whether the recording is whole.
    pub fn finish(mut self) -> (Vec<Record>, bool) {
        self.links.abort_all();
        for member in self.members.iter().filter(|member| member.unknown > 0).take(ECHOES) {
            let messages = text::count(member.unknown, "message");
            log::warn!("{}: passed over {messages} that only a later kptrace can read", member.node);
        }
        let recorded = self.recorder.take().map_or(Ok(()), |recorder| recorder.finish(host::now()));
        let is_whole = recorded.map_err(|last_word| self.tell_of_recording(last_word)).is_ok();
        self.merge.finish();
        (self.merge.records, is_whole)
    }

    fn tick(&mut self) {
        let now = host::now();
        if now >= self.next_ping {
            self.next_ping = now + (PING - TICK / 2);
            self.members.iter().for_each(|member| member.ping(now));
        }
        let is_too_late = self.stopped_at.is_some_and(|stopped| now >= stopped + LAST_WORDS);
        for index in 0..self.members.len() {
            let member = &mut self.members[index];
            let garbled = std::mem::take(&mut member.garbled);
            if is_too_late && !member.has_ended {
                self.lose(index, Trouble::new(NodeProblem::Slow, "it did not give its last reports in time"));
            } else if let Some(trouble) = member.lateness(now).filter(|_| self.stopped_at.is_none()) {
                self.name(index, trouble);
            }
            if garbled > 0 {
                self.status(index, StatusEvent::Lost { lost: Loss { records: garbled, ..Loss::default() } });
            }
        }
        // Until an agent has begun nothing is written, so that a watch that fails leaves no file.
        let (now, has_begun) = (host::now(), self.has_begun());
        let recorder = self.recorder.as_mut().filter(|_| has_begun);
        if let Some(news) = recorder.and_then(|recorder| recorder.tick(now, self.merge.is_waiting())) {
            self.tell_of_recording(news);
        }
        self.merge.tick(now);
    }

    fn handle(&mut self, index: usize, event: Event) {
        let member = &mut self.members[index];
        match event {
            _ if member.has_ended => {}
            Event::Unknown => member.unknown += 1,
            Event::Garbled => member.garbled += 1,
            Event::Warning(words) => self.warn(index, words),
            Event::Ended(_) if member.has_finished && self.stopped_at.is_some() => member.has_ended = true,
            Event::Ended(trouble) => self.lose(index, trouble),
            Event::Said(message, text) => {
                let is_back = member.note(&message, host::now());
                match message {
                    Message::Hello { version, .. } if version != env!("CARGO_PKG_VERSION") => {
                        let own = env!("CARGO_PKG_VERSION");
                        self.warn(
                            index,
                            format!("runs kptrace {version:.40} and not {own}, so its reports may differ"),
                        );
                    }
                    Message::Offers(_) | Message::Connected(_) | Message::Described { .. } => {
                        if self.answers.len() < QUEUE + 2 * self.members.len() {
                            self.answers.push((index, message));
                        }
                    }
                    message => self.hear(index, message, &text),
                }
                if is_back {
                    self.status(index, StatusEvent::NodeBack);
                }
            }
        }
    }

    fn hear(&mut self, index: usize, message: Message, text: &[u8]) {
        let now = host::now();
        self.recorder.iter_mut().for_each(|recorder| recorder.add(index, now, &message, text));
        let is_attempt = matches!(message, Message::Attempt(_));
        match message.tell(&self.members[index].node, now) {
            Some(said) => self.merge.hear(index, now, said),
            None => self.members[index].garbled += u64::from(is_attempt),
        }
    }

    fn lose(&mut self, index: usize, trouble: Trouble) {
        self.members[index].has_ended = true;
        self.name(index, trouble);
    }

    fn name(&mut self, index: usize, trouble: Trouble) {
        let member = &mut self.members[index];
        let trouble = member.trouble.insert(trouble.on_node(member.is_unready));
        let event = StatusEvent::NodeLost { problem: trouble.problem, reason: trouble.words(&member.node) };
        self.status(index, event);
    }

    /// As if the node had said it, so that a recording has it too.
    fn status(&mut self, index: usize, event: StatusEvent) {
        let message = Message::Status(Status { time: Timestamp::now(), node: self.members[index].node.clone(), event });
        let text = message.to_line();
        self.hear(index, message, &text);
    }

    fn tell_of_recording(&mut self, event: StatusEvent) {
        self.merge.records.push(Record::Status(Status { time: Timestamp::now(), node: host::name(), event }));
    }

    fn warn(&mut self, index: usize, words: String) {
        if self.warnings.len() == MAX_WARNINGS {
            self.warnings.clear();
        }
        let (node, times) = (&self.members[index].node, self.warnings.entry(words.clone()).or_default());
        *times += 1;
        match *times {
            ..=ECHOES => log::warn!("{node}: {words}"),
            times if times == ECHOES + 1 => log::warn!("{node} and perhaps more nodes: {words}"),
            _ => {}
        }
    }
}

/// Reading the agents is half of the work, so it has a thread of its own, which ends with the fleet.
fn start_readers(events: mpsc::Sender<(usize, Event)>) -> Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name("agents".into()).spawn(move || runtime.block_on(events.closed()))?;
    Ok(handle)
}
