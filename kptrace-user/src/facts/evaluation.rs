//! Facts that are worked out from the rules, where no trace shows which of them decided.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::rules::{ChainId, Excerpt};
use crate::net::Mark;

/// A rule or policy that decides a packet's fate, or may.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub excerpt: Excerpt,
    /// The excerpt's rules as iptables prints them, by position. Empty for native nftables rules.
    pub texts: Vec<(usize, String)>,
    /// The chains that lead to it, from the base chain to its own.
    pub trail: Vec<SmolStr>,
    pub near_miss: Option<NearMiss<Quote>>,
}

/// Why KUBE-FORWARD, which exists to accept a Service's packets, did not accept one. `R` is a rule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NearMiss<R> {
    /// It would have accepted the packet. `jump` leads to it, but the packet does not take that;
    /// `None` if no rule leads to it.
    NotReached { jump: Option<R> },
    /// It would have accepted the packet, but the jump to it comes after the rule that stopped it.
    ComesAfter { jump: R },
    /// Its rule `accept` needs a mark that no rule set.
    MarkNeverSet { accept: R, mark: Mark },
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
            Self::MarkOverwritten { mark, by } => NearMiss::MarkOverwritten { mark, by: by.map(convert) },
            Self::Empty => NearMiss::Empty,
        }
    }
}

/// An iptables rule, or a chain's policy, with its place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quote {
    #[serde(flatten)]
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
