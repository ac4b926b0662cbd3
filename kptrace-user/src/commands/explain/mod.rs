//! Predicts what a node would do with a SYN from outside, from its rules alone and with no traffic.

mod cause;
mod doubt;
pub mod file;
mod fragment;
mod ipvs;
mod limits;
mod node;
mod outsider;
mod predicted;
mod ruleset;
mod view;

use std::net::IpAddr;

use anyhow::{Context, Result};
use linux::rulebook::Rulebook;
use model::{facts::ebpf_proxy::EbpfProxy, net::Family};
use rules::{evaluate::Branch, save::Dump};

use self::{node::Node, ruleset::Ruleset};

pub use doubt::Doubt;
pub use file::Saved;
pub use fragment::Fragment;
pub use predicted::PredictedPath;
pub use view::Explanation;

/// A node as an outside client meets it.
pub struct Outside {
    /// One family's rules may be unreadable, as on a node without `ip6tables`, and the other's still count.
    ipv4: Result<Ruleset, Doubt>,
    ipv6: Result<Ruleset, Doubt>,
    /// `None` for a saved dump.
    node: Option<Node>,
}

/// The SYN to ask about.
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
    /// Reads this node's rules and addresses, once. It needs `CAP_NET_ADMIN`.
    pub fn live() -> Result<Self> {
        let mut rules = Rulebook::new();
        rules.check_access().context("cannot read this node's rules, which needs root (CAP_NET_ADMIN)")?;
        let [ipv4, ipv6] = Family::BOTH
            .map(|family| Ruleset::live(&mut rules, family).map_err(|error| Doubt::Unreadable(error.to_string())));
        Ok(Self { ipv4, ipv6, node: Some(Node::read().context("cannot read this node's addresses")?) })
    }

    pub fn saved(dump: Dump) -> Self {
        let dump = dump.into();
        let [ipv4, ipv6] = Family::BOTH.map(|family| Ruleset::saved(&dump, family));
        Self { ipv4, ipv6, node: None }
    }

    fn rules(&self, family: Family) -> &Result<Ruleset, Doubt> {
        if family == Family::Ipv4 { &self.ipv4 } else { &self.ipv6 }
    }

    pub fn predict_syn(&self, syn: Syn) -> Prediction {
        let rules = match self.rules(syn.family) {
            Ok(rules) => rules,
            Err(reason) => return Prediction::CannotJudge { reason: reason.clone(), possible: Vec::new() },
        };
        if let Some(proxy) = self.node.as_ref().and_then(|node| EbpfProxy::among(&node.links))
            && rules.proxies.is_empty()
        {
            return Prediction::CannotJudge { reason: Doubt::EbpfProxy(proxy), possible: Vec::new() };
        }
        let Some(assumptions) = outsider::Assumptions::new(syn, rules, self.node.as_ref()) else {
            return Prediction::CannotJudge { reason: Doubt::NoAddress(syn.family), possible: Vec::new() };
        };
        let branches: Vec<Branch> = assumptions.branches(&rules.dumps());
        let paths: Vec<_> = branches.iter().filter_map(|branch| assumptions.predicted(branch)).collect();
        match assumptions.doubt(&branches, &paths) {
            Some(reason) => Prediction::CannotJudge { reason, possible: paths },
            None => Prediction::Judged(paths),
        }
    }
}
