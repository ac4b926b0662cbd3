//! Predicts what a node would do with a SYN from outside, with no traffic.
//!
//! The evaluator gives each way that the SYN may take. Each becomes the packet events that a trace would
//! show, and goes to the same causes as a trace does.

mod answers;
mod assumptions;
mod doubt;
mod events;
mod ipvs;
mod limits;
mod node;
mod path;
mod ruleset;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use model::{
    facts::{Answer, Query, other_proxy::OtherProxy},
    input::Start,
    net::{Family, Namespace, Protocol},
    report::Setup,
    time::Clock,
};
use rules::Ruleset;

use self::{answers::Answers, assumptions::Assumptions};
pub use self::{doubt::Doubt, node::Node, path::PredictedPath, ruleset::NodeRules};

/// Looks up a fact at once. `None` if it cannot be read.
pub type LookUp = Box<dyn FnMut(&Query) -> Option<Answer>>;

/// A node as an outside client meets it.
pub struct Outside {
    /// That of the packets which it is asked about.
    protocol: Protocol,
    /// One family's rules may be unreadable, and the other's still count.
    ipv4: Result<NodeRules, Doubt>,
    ipv6: Result<NodeRules, Doubt>,
    /// `None` for a saved dump.
    node: Option<Node>,
    start: Start,
    answers: Answers,
}

/// The SYN, or the first datagram of a flow, to ask about.
#[derive(Clone, Copy, Debug)]
pub struct Syn {
    pub port: u16,
    pub family: Family,
    /// Any client that is neither a pod nor the node, if `None`.
    pub from: Option<IpAddr>,
    /// The node's main address, if `None`.
    pub to: Option<IpAddr>,
}

pub enum Prediction {
    /// One for each branch, such as each endpoint. Never empty.
    Judged(Vec<PredictedPath>),
    /// `possible` holds the branches that could be followed.
    CannotJudge { reason: Doubt, possible: Vec<PredictedPath> },
}

impl Outside {
    /// `look_up` is asked for what `rules` and `node` do not hold.
    pub fn live(
        protocol: Protocol,
        rules: [Result<NodeRules, Doubt>; 2],
        node: Node,
        clock: Clock,
        look_up: LookUp,
    ) -> Self {
        Self::new(protocol, rules, Some(node), clock, look_up)
    }

    pub fn saved(protocol: Protocol, dump: Ruleset, clock: Clock, look_up: LookUp) -> Self {
        let dump = dump.into();
        Self::new(protocol, Family::BOTH.map(|family| NodeRules::saved(&dump, protocol, family)), None, clock, look_up)
    }

    fn new(
        protocol: Protocol,
        [ipv4, ipv6]: [Result<NodeRules, Doubt>; 2],
        node: Option<Node>,
        clock: Clock,
        look_up: LookUp,
    ) -> Self {
        let name = node.as_ref().map(|node| node.name.clone()).unwrap_or_default();
        let (run, namespace, setup) = ("explain".into(), Namespace::default(), Setup::default());
        let start = Start { node: name, run, namespace, clock, setup, questions: crate::QUESTIONS };
        Self { protocol, ipv4, ipv6, node, answers: Answers::new(namespace, look_up), start }
    }

    fn rules(&self, family: Family) -> &Result<NodeRules, Doubt> {
        if family == Family::Ipv4 { &self.ipv4 } else { &self.ipv6 }
    }

    pub fn predict_syn(&self, syn: Syn) -> Prediction {
        let rules = match self.rules(syn.family) {
            Ok(rules) => rules,
            Err(reason) => return Prediction::CannotJudge { reason: reason.clone(), possible: Vec::new() },
        };
        if let Some(proxy) = self.node.as_ref().and_then(|node| OtherProxy::among(&node.links))
            && rules.proxies.is_empty()
        {
            return Prediction::CannotJudge { reason: Doubt::OtherProxy(proxy), possible: Vec::new() };
        }
        if self.node.as_ref().zip(syn.from).is_some_and(|(node, from)| node.link_with(from).is_some()) {
            return Prediction::CannotJudge { reason: Doubt::FromNode, possible: Vec::new() };
        }
        let Some(assumptions) = Assumptions::new(syn, rules, self) else {
            return Prediction::CannotJudge { reason: Doubt::NoAddress(syn.family), possible: Vec::new() };
        };
        let branches = assumptions.branches();
        let paths: Vec<_> = branches.iter().filter_map(|branch| assumptions.predicted(branch)).collect();
        match assumptions.doubt(&branches, &paths) {
            Some(reason) => Prediction::CannotJudge { reason, possible: paths },
            None => Prediction::Judged(paths),
        }
    }
}
