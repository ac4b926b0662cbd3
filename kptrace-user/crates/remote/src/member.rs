//! How one node of a fleet is doing.

use std::{net::IpAddr, time::Duration};

use model::{
    report::{NodeProblem, Setup, StatusEvent},
    time::Moment,
};
use smol_str::SmolStr;
use tokio::sync::mpsc;
use wire::protocol::{Message, Order};

use super::AgentHost;

/// How long an agent may take to start, and how far it may then fall behind, before it is called slow.
const START_PATIENCE: Duration = Duration::from_secs(10);
const LAG_PATIENCE: Duration = Duration::from_secs(5);
/// The wait before an agent is started again doubles between these, unless the agent had run for the longer.
const MIN_RESPITE: Duration = Duration::from_secs(1);
const MAX_RESPITE: Duration = Duration::from_secs(120);
const QUEUE: usize = 32;
const MAX_REASON: usize = 400;

pub struct Member {
    pub node: SmolStr,
    pub is_unready: bool,
    /// Those that its Node lists.
    pub addresses: Vec<IpAddr>,
    /// From when it began to trace.
    pub setup: Option<Setup>,
    pub trouble: Option<Trouble>,
    /// Whether its agent has given its last record.
    pub has_finished: bool,
    /// Whether nothing more will come from it.
    pub has_ended: bool,
    /// Lines that could not be read, since they were last reported.
    pub garbled: u64,
    /// Messages that only a later release knows.
    pub(super) unknown: usize,
    has_greeted: bool,
    has_progressed: bool,
    /// When it will be called slow.
    due: Moment,
    orders: Option<mpsc::Sender<Order>>,
    /// Where its agent was last started, and when.
    launched: Option<(AgentHost, Moment)>,
    ended_at: Moment,
    respite: Duration,
}

/// Why a node takes no part, or takes part late.
#[derive(Clone, Debug)]
pub struct Trouble {
    pub problem: NodeProblem,
    pub reason: String,
}

impl Member {
    pub(super) fn new(node: SmolStr, is_unready: bool, addresses: Vec<IpAddr>) -> Self {
        let (setup, trouble, has_finished, garbled, has_greeted, has_progressed) = Default::default();
        let (unknown, due, orders, launched, ended_at) = Default::default();
        Self {
            node,
            is_unready,
            addresses,
            setup,
            trouble,
            has_finished,
            has_ended: true,
            garbled,
            unknown,
            has_greeted,
            has_progressed,
            due,
            orders,
            launched,
            ended_at,
            respite: MIN_RESPITE,
        }
    }

    /// Readies it for a new agent, whose orders it returns. Its trouble stays until that agent answers.
    pub(super) fn begin(&mut self, host: &AgentHost, starts_at: Moment) -> mpsc::Receiver<Order> {
        let (orders, receiver) = mpsc::channel(QUEUE);
        (self.setup, self.has_finished, self.has_ended, self.has_greeted, self.has_progressed) = Default::default();
        (self.orders, self.due) = (Some(orders), starts_at + START_PATIENCE);
        self.launched = Some((host.clone(), starts_at));
        receiver
    }

    pub(super) fn end(&mut self, now: Moment) {
        let has_lasted = self.launched.as_ref().is_some_and(|(_, since)| now.since(*since) > MAX_RESPITE);
        self.respite = if has_lasted { MIN_RESPITE } else { (self.respite * 2).min(MAX_RESPITE) };
        (self.has_ended, self.ended_at) = (true, now);
    }

    /// Whether to start an agent in this pod. One that refused, or has another version, will do so again.
    pub(super) fn is_worth_starting(&self, host: &AgentHost, now: Moment) -> bool {
        let is_new_pod = self.launched.as_ref().is_none_or(|(last, _)| last != host);
        let problem = self.trouble.as_ref().map(|trouble| trouble.problem);
        let is_lasting = matches!(problem, Some(NodeProblem::Forbidden | NodeProblem::Version));
        self.has_ended && (is_new_pod || !is_lasting && now >= self.ended_at + self.respite)
    }

    /// Whether it is tracing, and its clock has been read.
    pub fn is_ready(&self) -> bool {
        self.setup.is_some() && self.has_progressed && !self.has_ended
    }

    /// Never waits. An agent that takes no orders is soon called slow.
    pub fn order(&self, order: Order) {
        let _ = self.orders.as_ref().map(|orders| orders.try_send(order));
    }

    /// Pings leave room for the orders that matter.
    pub(super) fn ping(&self, now: Moment) {
        if self.has_greeted && self.orders.as_ref().is_some_and(|orders| orders.capacity() > QUEUE / 2) {
            self.order(Order::Ping(now));
        }
    }

    /// Returns whether it has caught up after being slow or lost.
    pub(super) fn note(&mut self, message: &Message, now: Moment) -> bool {
        match message {
            Message::Hello { .. } => self.has_greeted = true,
            Message::Status(status) => match &status.event {
                StatusEvent::Start(setup) => {
                    (self.setup, self.due) = (Some(setup.clone()), now + LAG_PATIENCE);
                    self.ping(now);
                }
                StatusEvent::End { .. } => self.has_finished = true,
                _ => {}
            },
            Message::Progress { echo, lag, .. } => {
                let heard = now.min(*echo) - *lag;
                (self.has_progressed, self.due) = (true, self.due.max(heard + LAG_PATIENCE));
                return now.since(heard) < LAG_PATIENCE / 2 && self.trouble.take().is_some();
            }
            _ => {}
        }
        false
    }

    /// What to say of it, if it has just become slow.
    pub(super) fn lateness(&self, now: Moment) -> Option<Trouble> {
        let reason = match self.setup {
            _ if now < self.due || self.trouble.is_some() || self.has_ended => return None,
            Some(_) => format!("its reports are more than {} s behind", LAG_PATIENCE.as_secs()),
            None => format!("its agent has not started in {} s", START_PATIENCE.as_secs()),
        };
        Some(Trouble::new(NodeProblem::Slow, reason))
    }
}

impl Trouble {
    pub fn new(problem: NodeProblem, reason: impl AsRef<str>) -> Self {
        Self { problem, reason: reason.as_ref().chars().take(MAX_REASON).collect() }
    }

    /// A Node that is not ready explains more than what went wrong on it.
    pub(super) fn on_node(self, is_unready: bool) -> Self {
        match self.problem {
            NodeProblem::NoAgent if is_unready => {
                Self::new(NodeProblem::Down, format!("it is not ready, and {}", self.reason))
            }
            _ => self,
        }
    }

    pub fn words(&self, node: &str) -> String {
        let state = match self.problem {
            NodeProblem::Down => "is down",
            NodeProblem::Slow => "is slow",
            NodeProblem::Forbidden => "is forbidden",
            NodeProblem::Version => "is on another version",
            NodeProblem::NoAgent => "has no agent",
            NodeProblem::Failed => "cannot be traced",
        };
        format!("{node} {state}: {}", self.reason)
    }
}
