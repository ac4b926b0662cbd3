//! Facts that are worked out from the rules, where no trace shows which of them decided.

use smol_str::SmolStr;

use super::rules::{Action, ChainId, Excerpt, Rule};
use crate::net::Mark;

/// The rules that fit what the kernel was seen to do with a packet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Evaluation {
    pub findings: Vec<Finding>,
    /// In words, the rules that could not be followed, any of which may have done it too.
    pub gaps: Vec<String>,
    /// Whether knowing the client's address or port could change the answer.
    pub turns_on_client: bool,
    /// Whether every way through the rules stops the packet.
    pub is_sure_to_stop: bool,
    /// For a packet that passed, the rules that must have kept it from conntrack or from the rest of a nat chain.
    pub exemptions: Vec<Finding>,
    /// For a packet that passed, the chains of iptables' nat table that it must have entered.
    pub nat_chains: Vec<SmolStr>,
}

/// A rule or policy that decides a packet's fate, or may.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub excerpt: Excerpt,
    /// The excerpt's rules as iptables or nft prints them, by position.
    pub texts: Vec<(usize, String)>,
    /// The chains that lead to it, from the base chain to its own.
    pub trail: Vec<SmolStr>,
    pub near_miss: Option<NearMiss<Quote>>,
    pub limit: Option<Limit>,
}

/// A limit on a rate or a count, without which a packet would have gone another way.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    pub rule: Quote,
    /// Its part of the rule's text.
    pub words: String,
}

/// A native nftables rule or policy that can end a packet's way, or change where it goes. Only recordings
/// from before such rules were evaluated hold these.
#[derive(Clone, Debug, PartialEq)]
pub struct Hazard {
    pub finding: Finding,
    /// What the rule does, or an element of its verdict map.
    pub action: Action,
    /// The rules that lead to it, and itself. A packet must match them all.
    pub conditions: Vec<Rule>,
}

impl Hazard {
    /// `ports` holds each destination port that the packet has on its way; it is empty if one is unknown.
    pub fn may_apply(&self, protocol: u8, ports: &[u16]) -> bool {
        self.conditions.iter().all(|rule| {
            let has_port = rule.ports.iter().any(|range| ports.iter().any(|port| range.contains(port)));
            rule.protocol.is_none_or(|own| own == protocol) && (has_port || rule.ports.is_empty() || ports.is_empty())
        })
    }
}

/// Why KUBE-FORWARD, which exists to accept a Service's packets, did not accept one. `R` is a rule.
#[derive(Clone, Debug, PartialEq)]
pub enum NearMiss<R> {
    /// It would have accepted the packet. `jump` leads to it, but the packet does not take that;
    /// `None` if no rule leads to it.
    NotReached { jump: Option<R> },
    /// It would have accepted the packet, but the jump to it comes after the rule that stopped it.
    ComesAfter { jump: R },
    /// Its rule `accept` needs a mark that no rule set.
    MarkNeverSet { accept: R, mark: Mark },
    /// It lacks that mark, and nothing shows whether it ever had it.
    MarkMissing { accept: R, mark: Mark },
    /// The packet had that mark and lost it; `by` is `None` if none of the steps took it away.
    MarkOverwritten { mark: Mark, by: Option<R> },
    /// It has no rules.
    Empty,
}

impl<R> NearMiss<R> {
    pub fn map<T>(self, convert: impl Fn(R) -> T) -> NearMiss<T> {
        match self {
            Self::NotReached { jump } => NearMiss::NotReached { jump: jump.map(convert) },
            Self::ComesAfter { jump } => NearMiss::ComesAfter { jump: convert(jump) },
            Self::MarkNeverSet { accept, mark } => NearMiss::MarkNeverSet { accept: convert(accept), mark },
            Self::MarkMissing { accept, mark } => NearMiss::MarkMissing { accept: convert(accept), mark },
            Self::MarkOverwritten { mark, by } => NearMiss::MarkOverwritten { mark, by: by.map(convert) },
            Self::Empty => NearMiss::Empty,
        }
    }
}

/// A rule, or a chain's policy, with its place.
#[derive(Clone, Debug, PartialEq)]
pub struct Quote {
    pub chain: ChainId,
    /// Counted from 1. `None` for the policy.
    pub position: Option<usize>,
    pub text: Option<String>,
}

impl std::fmt::Display for Quote {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.position {
            Some(position) => write!(f, "rule {position} of {}/{}", self.chain.table.name, self.chain.name),
            None => write!(f, "the policy of {}/{}", self.chain.table.name, self.chain.name),
        }
    }
}
