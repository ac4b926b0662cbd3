//! One way that a packet may take through the rules.

use model::{facts::rules::Backend, net::Hook};

use super::{End, MarkBits, Packet, Question, rule::Answers};
use crate::save::{Chain, Table};

#[derive(Clone, Debug)]
pub struct Branch<'d> {
    /// The rules that match on this way, and the policies that decide, in order. A rule that may
    /// or may not match is left out if that makes no difference.
    pub steps: Vec<Step<'d>>,
    pub outcome: Outcome,
    /// The last hook that the packet reaches.
    pub hook: Hook,
    /// As it is at the end.
    pub packet: Packet,
    /// What must be so for the packet to go this way. A long list lacks its later rules that do not match.
    pub assumptions: Vec<Assumption<'d>>,
    /// The share of such packets that `statistic` matches send this way, if the assumptions hold.
    pub probability: f64,
    pub(super) memory: Memory<'d>,
}

impl<'d> Branch<'d> {
    pub(super) fn start(hook: Hook, packet: Packet) -> Self {
        let (steps, assumptions) = (Vec::new(), Vec::new());
        Self { steps, outcome: Outcome::Passed, hook, packet, assumptions, probability: 1.0, memory: Memory::default() }
    }

    /// The rule or policy that stops the packet; for one that passes, the first that translates it.
    pub fn decider(&self) -> Option<&Step<'d>> {
        match self.outcome {
            Outcome::Passed => self.steps.iter().find(|step| step.effect.translates()),
            Outcome::Dropped | Outcome::Rejected | Outcome::Unknown(Obstacle::Target) => self.steps.last(),
            Outcome::Unknown(_) => None,
        }
    }

    /// Joins the branches that have the same future, keeping only what their pasts have in common.
    /// All come from one branch, whose probability was `probability`; those that chance has split stay apart.
    pub(super) fn join(branches: Vec<Self>, probability: f64) -> Vec<Self> {
        let mut joined: Vec<Self> = Vec::new();
        for branch in branches {
            let is_twin = |other: &&mut Self| {
                other.probability == probability
                    && other.packet == branch.packet
                    && other.memory.has_met_ct_target == branch.memory.has_met_ct_target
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
        self.memory.has_changed_sets |= other.memory.has_changed_sets;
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
    pub answers: Answers<'d>,
    pub has_met_ct_target: bool,
    pub has_changed_sets: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Passed,
    Dropped,
    Rejected,
    Unknown(Obstacle),
}

/// Why a packet could not be followed further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The last step's target leaves the decision to a program, as NFQUEUE does, or is not understood.
    Target,
    /// The dump does not show all of this table.
    MissingRules { table: &'static str },
    /// The limit on branches, on nested jumps or on rules tried was reached.
    Limit,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step<'d> {
    pub hook: Hook,
    pub rule: RuleRef<'d>,
    pub effect: Effect<'d>,
}

/// A rule of a dump, or a chain's policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleRef<'d> {
    /// `None` if the dump does not say.
    pub backend: Option<Backend>,
    pub table: &'d str,
    pub chain: &'d str,
    /// Counted from 1. The policy's is one past the last rule's.
    pub position: usize,
    /// `None` for the policy.
    pub text: Option<&'d str>,
}

impl<'d> RuleRef<'d> {
    pub(super) fn new(table: &'d Table, chain: &'d Chain, index: usize) -> Self {
        let text = chain.rules.get(index).map(AsRef::as_ref);
        Self { backend: table.backend, table: &table.name, chain: &chain.name, position: index + 1, text }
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

    /// Whether it leads to a chain whose name starts so.
    pub fn jumps_to(self, start: &str) -> bool {
        matches!(self, Self::Jump(chain) if chain.starts_with(start))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Assumption<'d> {
    /// That the undecided matches of a rule all pass, or that they do not.
    Rule { rule: RuleRef<'d>, questions: Vec<Question<'d>>, matches: bool },
    /// That the destination is, or is not, an address of the node.
    Local(bool),
    /// That the nat chains run, as they do only for a connection's first packet, or that they do not.
    NatRuns(bool),
}
