//! One way that a packet may take through the rules.

use std::fmt;

use model::{facts::rules::ChainId, net::Hook};

use super::{End, MarkBits, Packet};
use crate::{
    BaseChain, Chain, Table,
    rule::{Field, Match, Rule, Test},
};

#[derive(Clone, Debug)]
pub struct Branch<'d> {
    /// The rules that match on this way, and the policies that decide, in order. A rule that may
    /// or may not match is left out if that makes no difference.
    pub steps: Vec<Step<'d>>,
    pub outcome: Outcome,
    /// The last hook that the packet reaches.
    pub hook: Hook,
    pub progress: Progress,
    /// The name of the last table that it reaches.
    pub table: &'d str,
    /// As it is at the end.
    pub packet: Packet,
    /// What must be so for the packet to go this way. A long list lacks its later rules that do not match.
    pub assumptions: Vec<Assumption<'d>>,
    /// The share of such packets that chance sends this way, if the assumptions hold.
    pub probability: f64,
    pub(super) memory: Memory<'d>,
}

impl<'d> Branch<'d> {
    pub(super) fn start(hook: Hook, packet: Packet) -> Self {
        let (steps, assumptions, memory) = Default::default();
        let (outcome, progress) = (Outcome::Passed, Progress::InHook);
        Self { steps, outcome, hook, progress, table: "", packet, assumptions, probability: 1.0, memory }
    }

    /// The rule or policy that stops the packet; for one that passes, the first that translates it.
    pub fn decider(&self) -> Option<&Step<'d>> {
        match self.outcome {
            Outcome::Passed => self.steps.iter().find(|step| step.effect.translates()),
            Outcome::Dropped | Outcome::Rejected | Outcome::Unknown(Obstacle::Target) => self.steps.last(),
            Outcome::Unknown(_) => None,
        }
    }

    pub(super) fn ends_as(&self, other: &Self) -> bool {
        let end = |branch: &Self| (branch.outcome, branch.decider().map(|step| step.rule));
        end(self) == end(other) && (self.outcome != Outcome::Passed || self.packet == other.packet)
    }

    /// Joins the branches that have the same future, keeping only what their pasts have in common.
    /// All come from one branch, whose probability was `probability`; those that chance has split stay apart.
    pub(super) fn join(branches: Vec<Self>, probability: f64) -> Vec<Self> {
        let mut joined: Vec<Self> = Vec::new();
        for branch in branches {
            let is_twin = |other: &&mut Self| {
                other.probability == probability
                    && other.packet == branch.packet
                    && other.memory.may_be_untracked == branch.memory.may_be_untracked
            };
            match (branch.probability == probability).then(|| joined.iter_mut().find(is_twin)).flatten() {
                Some(twin) => twin.keep_common(&branch),
                None => joined.push(branch),
            }
        }
        joined
    }

    /// Keeps only what is true of `other` too.
    pub fn keep_common(&mut self, other: &Self) {
        intersect(&mut self.steps, &other.steps, |one, other| (one.hook, one.rule) == (other.hook, other.rule));
        intersect(&mut self.assumptions, &other.assumptions, PartialEq::eq);
        intersect(&mut self.memory.answers, &other.memory.answers, PartialEq::eq);
        self.memory.has_changed_ipsets |= other.memory.has_changed_ipsets;
        if self.packet.mark != other.packet.mark {
            self.packet.mark = MarkBits::UNKNOWN;
        }
    }
}

/// Keeps those of `items` that `others` has too, in the same order.
fn intersect<T>(items: &mut Vec<T>, mut others: &[T], is_same: impl Fn(&T, &T) -> bool) {
    items.retain(|item| {
        others.iter().position(|other| is_same(item, other)).inspect(|at| others = &others[at + 1..]).is_some()
    });
}

/// What a branch has met that bears on later rules.
#[derive(Clone, Debug, Default)]
pub(super) struct Memory<'d> {
    /// What it has assumed of some tests.
    pub answers: Vec<(&'d Test, bool)>,
    /// Whether a notrack would still have its effect.
    pub may_be_untracked: bool,
    /// The packet is given as one that conntrack knows, whatever the rules say.
    pub stays_tracked: bool,
    pub has_changed_ipsets: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Passed,
    Dropped,
    Rejected,
    Unknown(Obstacle),
}

/// Where a branch ends, from its last hook. A device's or a bridge's chains stop a packet outside IP's hooks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    BeforeHook,
    InHook,
    AfterHook,
}

/// Why a packet could not be followed further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The last step's target leaves the decision to a program, as NFQUEUE does, or is not understood.
    Target,
    /// Not all of its last table is shown.
    MissingRules,
    /// The limit on branches, on nested jumps or on rules tried was reached.
    Limit,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step<'d> {
    pub hook: Hook,
    pub rule: RuleRef<'d>,
    pub effect: Effect<'d>,
}

/// A rule, or a chain's policy.
#[derive(Clone, Copy)]
pub struct RuleRef<'d> {
    pub table: &'d Table,
    /// The base chain by which the packet came.
    pub base: &'d BaseChain,
    pub chain: &'d Chain,
    /// The policy's is one past the last rule's.
    pub index: usize,
}

impl<'d> RuleRef<'d> {
    /// `None` for the policy, as are its text and position.
    pub fn rule(self) -> Option<&'d Rule> {
        self.chain.rules.get(self.index)
    }

    pub fn text(self) -> Option<&'d str> {
        Some(&self.rule()?.text)
    }

    /// Counted from 1.
    pub fn position(self) -> Option<usize> {
        self.rule().map(|_| self.index + 1)
    }
}

impl PartialEq for RuleRef<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.chain, other.chain) && self.index == other.index
    }
}

impl fmt::Debug for RuleRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let position = self.position().map_or("policy".into(), |position| position.to_string());
        write!(f, "{}/{}/{position}", self.table.name, self.chain.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect<'d> {
    Accept,
    Drop,
    Reject {
        with: Option<&'d str>,
    },
    /// Or a goto.
    Jump(&'d str),
    Return,
    Dnat(End),
    Snat(End),
    Mark {
        from: MarkBits,
        to: MarkBits,
    },
    NoTrack,
    /// It logs or counts, or changes something other than the packet.
    None,
    Unknown,
}

impl Effect<'_> {
    pub fn translates(self) -> bool {
        matches!(self, Self::Dnat(_) | Self::Snat(_))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Assumption<'d> {
    /// That the undecided matches of a rule all pass, or that they do not.
    Rule { rule: RuleRef<'d>, questions: Vec<Question<'d>>, matches: bool },
    /// That the packet has this key of a rule's map, or none of those that it may have.
    Element { rule: RuleRef<'d>, key: Option<&'d str>, is_about_ends: bool },
    /// That a statement which is not understood does nothing.
    NoEffect(RuleRef<'d>),
    /// That a base chain runs before the others of its priority.
    RunsFirst { chain: ChainId, is_nat: bool },
    /// That the packet passes a bridge, or that it does not.
    Bridged(bool),
    /// That it passes the device of an ingress or egress chain, or that it does not.
    OnDevice(&'d BaseChain, bool),
    /// That the destination is, or is not, an address of the node.
    Local(bool),
    /// That the nat chains run, as they do only for a connection's first packet, or that they do not.
    NatRuns(bool),
}

/// A match that could not be decided.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Question<'d> {
    pub of: &'d Match,
    /// As a limit is, or a set that packets add themselves to.
    pub is_about_earlier_packets: bool,
}

impl Question<'_> {
    /// Whether knowing the packet's addresses and ports could decide it.
    pub(super) fn is_about_ends(&self) -> bool {
        !self.is_about_earlier_packets && self.of.test.reads(&Self::is_of_ends)
    }

    pub(super) fn is_of_ends(field: Field) -> bool {
        matches!(field, Field::Address(_) | Field::Port(_) | Field::OriginalAddress(_) | Field::OriginalPort(_))
    }
}

impl fmt::Display for Question<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.of.text)
    }
}
