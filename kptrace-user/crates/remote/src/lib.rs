//! The client's side of a cluster's trace: starts an agent on each node, and merges what they say.
//!
//! Kubernetes carries everything, so it also does the authentication and the audit. A node that
//! cannot take part is named, and the others go on.
//!
//! This crate is internal to kptrace, and may change in any release.

mod agents;
pub mod command;
mod launcher;
mod link;
pub mod manifest;
mod member;
mod on_demand;
mod process;
mod relay;
mod roster;

use std::{collections::HashMap, time::Duration};

use anyhow::{Result, bail};
use engine::merge::{Merge, Timing};
use jiff::Timestamp;
use model::{
    net::Address,
    report::{Loss, NodeProblem, Record, Status, StatusEvent},
    text,
    time::Moment,
};
use recording::ClusterRecorder;
use smol_str::SmolStr;
use tokio::{
    sync::mpsc,
    time::{Interval, MissedTickBehavior, interval},
};
use wire::protocol::{Message, Order, Request};

use self::{launcher::Launcher, link::Event};

pub use agents::{AgentFlags, Agents};
pub use member::{Member, Trouble};
pub use roster::{AgentHost, Post, Roster};

const TICK: Duration = Duration::from_millis(100);
const PING: Duration = Duration::from_millis(500);
/// Between two execs, so that the API server does not get them all at once.
const STAGGER: Duration = Duration::from_millis(5);
/// After a stop, how long agents may take over their last words.
const LAST_WORDS: Duration = Duration::from_secs(6);
/// How long a watch with no agent left waits for one to start again.
const LAST_HOPE: Duration = Duration::from_secs(30);
const QUEUE: usize = 256;
/// A warning that every node has is shown for so many.
const ECHOES: usize = 3;
const MAX_WARNINGS: usize = 256;

pub enum Work {
    /// It goes on while nodes come and go.
    Watch(Option<ClusterRecorder>),
    /// Each node lists its NodePorts, and traces those.
    Check,
    /// Each node traces the addresses that it is given.
    Trace(HashMap<SmolStr, Vec<Address>>),
}

pub struct Fleet {
    pub members: Vec<Member>,
    pub merge: Merge,
    /// What members have said that is not for the merge, for the caller to take.
    pub answers: Vec<(usize, Message)>,
    recorder: Option<ClusterRecorder>,
    events: mpsc::Receiver<(usize, Event)>,
    launcher: Launcher,
    /// The nodes with a running pod, as they change. A check keeps to those that it began with.
    listings: Option<mpsc::Receiver<Vec<Post>>>,
    takes_new_nodes: bool,
    /// When an agent last said something.
    heard_at: Moment,
    ticks: Interval,
    next_ping: Moment,
    stopped_at: Option<Moment>,
    warnings: HashMap<String, usize>,
}

impl Fleet {
    /// Returns once the first agent is tracing, and fails if none can.
    pub async fn start(roster: Roster, mut request: Request, work: Work) -> Result<Self> {
        host::allow_many_descriptors();
        let (posts, is_watch) = (roster.posts.clone(), matches!(work, Work::Watch(_)));
        request.is_check = matches!(work, Work::Check);
        request.is_among_others = posts.len() > 1 && !matches!(work, Work::Trace(_));
        let (mut recorder, addresses) = match work {
            Work::Watch(recorder) => (recorder, HashMap::new()),
            Work::Check => (None, HashMap::new()),
            Work::Trace(addresses) => (None, addresses),
        };
        recorder.iter_mut().for_each(|recorder| recorder.begin(posts.iter().map(|post| post.node.clone()).collect()));
        let (sender, events) = mpsc::channel(QUEUE);
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let merge = Merge::new(posts.iter().map(|post| (post.node.clone(), Timing::Measured)));
        let mut launcher = Launcher::new(roster.client.clone(), request, recorder.is_some(), sender)?;
        launcher.addresses = addresses;
        let (members, answers, next_ping, stopped_at, warnings, heard_at) = Default::default();
        let mut fleet = Self {
            takes_new_nodes: roster.takes_new_nodes,
            listings: is_watch.then(|| launcher.relist(roster)),
            members,
            merge,
            answers,
            recorder,
            events,
            launcher,
            heard_at,
            ticks,
            next_ping,
            stopped_at,
            warnings,
        };
        for (index, Post { node, is_unready, addresses, host, .. }) in posts.into_iter().enumerate() {
            fleet.members.push(Member::new(node, is_unready, addresses));
            match host {
                Ok(host) => fleet.launch(index, host, STAGGER * index as u32),
                Err(trouble) => fleet.lose(index, trouble),
            }
        }
        while !fleet.has_begun() {
            if fleet.has_no_agent() {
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

    fn has_no_agent(&self) -> bool {
        self.members.iter().all(|member| member.has_ended)
    }

    pub fn has_ended(&self) -> bool {
        let may_start_again = self.listings.is_some() && host::now() < self.heard_at + LAST_HOPE;
        self.has_no_agent() && (self.is_stopping() || !may_start_again)
    }

    /// On every node, and on those that start later.
    pub fn trace_rules(&mut self, is_wanted: bool) {
        (self.launcher.request.trace_rules, self.launcher.request.read_only) = (is_wanted, !is_wanted);
        self.members.iter().for_each(|member| member.order(Order::TraceRules(is_wanted)));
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
        self.launcher.end_all();
        for member in self.members.iter().filter(|member| member.unknown > 0).take(ECHOES) {
            let messages = text::count(member.unknown, "message");
            log::warn!("{}: passed over {messages} that only a later kptrace can read", member.node);
        }
        let recorded = self.recorder.take().map_or(Ok(()), |recorder| recorder.finish(host::now()));
        let is_whole = recorded.map_err(|last_word| self.tell_of_recording(last_word)).is_ok();
        self.merge.finish();
        (self.merge.records, is_whole)
    }

    fn launch(&mut self, index: usize, host: AgentHost, delay: Duration) {
        let member = &mut self.members[index];
        let orders = member.begin(&host, host::now() + delay);
        self.launcher.launch(index, member.node.clone(), host, orders, delay);
    }

    /// Starts an agent on each node that has joined, or whose agent has ended.
    fn start_again(&mut self, posts: Vec<Post>) {
        let mut delay = Duration::ZERO;
        for Post { node, host, .. } in posts {
            let known = self.members.iter().position(|member| member.node == node);
            let Some(host) = host.ok().filter(|_| !self.is_stopping()) else { continue };
            let Some(index) = known.or_else(|| self.takes_new_nodes.then(|| self.add_node(node))) else { continue };
            if self.members[index].is_worth_starting(&host, host::now()) {
                self.launch(index, host, delay);
                delay += STAGGER;
            }
        }
    }

    fn add_node(&mut self, node: SmolStr) -> usize {
        host::logging::say(&format!("{node} has joined the cluster, and is traced too"));
        self.recorder.iter_mut().for_each(|recorder| recorder.add_node(host::now(), &node));
        self.merge.add_node(node.clone());
        self.members.push(Member::new(node, false, Vec::new()));
        self.launcher.request.is_among_others = true;
        self.members.len() - 1
    }

    fn tick(&mut self) {
        if let Some(posts) = self.listings.as_mut().and_then(|listings| listings.try_recv().ok()) {
            self.start_again(posts);
        }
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
                self.heard_at = host::now();
                let is_back = member.note(&message, self.heard_at);
                match message {
                    Message::Hello { version, .. } if version != env!("CARGO_PKG_VERSION") => {
                        let own = env!("CARGO_PKG_VERSION");
                        self.warn(
                            index,
                            format!("runs kptrace {version:.40} and not {own}, so its reports may differ"),
                        );
                    }
                    Message::Offers(_) | Message::Connecting(_) | Message::Connected(_) | Message::Described { .. } => {
                        if self.answers.len() < QUEUE + 4 * self.members.len() {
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
        let member = &mut self.members[index];
        member.end(host::now());
        // An agent that fails to start again in the same way is no news.
        if member.setup.is_some() || member.trouble.as_ref().is_none_or(|known| known.problem != trouble.problem) {
            self.name(index, trouble);
        }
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
