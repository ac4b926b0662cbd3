//! Follows a packet through the chains of one table.

use super::{
    Assumption, Branch, Effect, Obstacle, Outcome, Question, RuleRef, Step,
    rule::{self, Applicable},
    target::{self, Target},
};
use crate::save::{Chain, Dump, Table, options::RuleOption};

/// An evaluation splits no more often than this. A branch that would split again ends as unknown.
pub const MAX_BRANCHES: usize = 5_000;
/// Ten passes over the largest dumps, which takes about a second.
const MAX_RULES_TRIED: usize = 2_000_000;
/// The kernel refuses loops, but a file may hold one. nftables itself stops at 16.
const MAX_DEPTH: usize = 64;
/// Loops aside, real paths are a few dozen steps long, and every split copies them.
const MAX_STEPS: usize = 300;
/// With session affinity each endpoint's branch would otherwise list every endpoint before it.
const MAX_ASSUMPTIONS: usize = 16;

/// What is left of one evaluation's limits.
pub struct Budget {
    splits: usize,
    rules: usize,
}

impl Budget {
    pub fn new() -> Self {
        Self { splits: MAX_BRANCHES - 1, rules: MAX_RULES_TRIED }
    }

    /// A copy of `branch` to send the other way. At the limit there is none, and `branch` ends.
    pub fn split<'d>(&mut self, branch: &mut Branch<'d>) -> Option<Branch<'d>> {
        if self.splits == 0 {
            branch.outcome = Outcome::Unknown(Obstacle::Limit);
            return None;
        }
        self.splits -= 1;
        Some(branch.clone())
    }
}

pub struct Walk<'d, 'b> {
    dump: &'d Dump,
    table: &'d Table,
    table_name: &'static str,
    budget: &'b mut Budget,
    /// The branches that have had this table's verdict, or could not be followed.
    ended: Vec<Branch<'d>>,
}

/// The branches that leave a chain without a verdict.
type Returned<'d> = Vec<Branch<'d>>;

impl<'d, 'b> Walk<'d, 'b> {
    pub fn new(dump: &'d Dump, table: &'d Table, table_name: &'static str, budget: &'b mut Budget) -> Self {
        Self { dump, table, table_name, budget, ended: Vec::new() }
    }

    /// Every way through a base chain, with its policy for the packets that no rule decides.
    pub fn base_chain(mut self, chain: &'d Chain, branch: Branch<'d>) -> Vec<Branch<'d>> {
        for mut branch in self.chain(chain, branch, 0) {
            let (effect, outcome) = if chain.drops_by_policy {
                (Effect::Drop, Outcome::Dropped)
            } else {
                (Effect::Accept, Outcome::Passed)
            };
            let rule = RuleRef::new(self.table, chain, chain.rules.len());
            branch.steps.push(Step { hook: branch.hook, rule, effect });
            self.end(branch, outcome);
        }
        self.ended
    }

    /// Whether a chain accepts the packet on every way through it.
    pub fn always_accepts(mut self, chain: &'d Chain, branch: Branch<'d>) -> bool {
        self.chain(chain, branch, 0).is_empty() && self.ended.iter().all(|branch| branch.outcome == Outcome::Passed)
    }

    fn chain(&mut self, chain: &'d Chain, branch: Branch<'d>, depth: usize) -> Returned<'d> {
        let missing = Outcome::Unknown(Obstacle::MissingRules { table: self.table_name });
        let mut returned = Vec::new();
        // Each branch that is still in this chain, with the index of its next rule.
        let mut pending = vec![(branch, 0)];
        while let Some((branch, start)) = pending.pop() {
            let sets = (!branch.memory.has_changed_sets).then_some(&self.dump.sets);
            let limit = if depth < MAX_DEPTH && branch.steps.len() < MAX_STEPS { self.budget.rules } else { 0 };
            let rest = &chain.rules[start..];
            let found = rest.iter().take(limit).enumerate().find_map(|(offset, text)| {
                Some((offset, rule::test(text, &branch.packet, sets, &branch.memory.answers)?))
            });
            self.budget.rules -= found.as_ref().map_or(rest.len().min(limit), |(offset, _)| offset + 1);
            match found {
                Some((offset, rule)) => {
                    let place = RuleRef::new(self.table, chain, start + offset);
                    let staying = self.rule(place, &rule, branch, depth, &mut returned);
                    pending.extend(staying.into_iter().rev().map(|branch| (branch, start + offset + 1)));
                }
                None if limit < rest.len() => self.end(branch, Outcome::Unknown(Obstacle::Limit)),
                None if !chain.is_whole => self.end(branch, missing),
                None => returned.push(branch),
            }
        }
        returned
    }

    /// Gives the branches that go on to the next rule.
    fn rule(
        &mut self,
        place: RuleRef<'d>,
        rule: &Applicable<'d>,
        mut branch: Branch<'d>,
        depth: usize,
        returned: &mut Returned<'d>,
    ) -> Vec<Branch<'d>> {
        let target = target::classify(&rule.target, self.table);
        let probability = branch.probability;
        let mut staying = Vec::new();
        if matches!(target, Target::Harmless) && (!rule.open.is_empty() || rule.chance < 1.0) {
            return vec![branch];
        }
        if !rule.open.is_empty() {
            staying.extend(self.budget.split(&mut branch).map(|other| assume(other, place, &rule.open, false)));
            branch = assume(branch, place, &rule.open, true);
        }
        if rule.chance < 1.0 {
            let other = self.budget.split(&mut branch);
            branch.probability *= if other.is_some() { rule.chance } else { 1.0 };
            staying.extend(other.map(|other| Branch { probability: probability * (1.0 - rule.chance), ..other }));
        }
        if branch.outcome != Outcome::Passed {
            self.ended.push(branch);
            return staying;
        }
        let effect = match target {
            Target::Jump(chain) | Target::Goto(chain) => Effect::Jump(&chain.name),
            Target::Harmless => Effect::None,
            Target::Extension => target::apply(&rule.target, &mut branch).unwrap_or(Effect::Unknown),
        };
        branch.steps.push(Step { hook: branch.hook, rule: place, effect });
        match (target, effect) {
            (Target::Jump(chain), _) => staying.extend(self.chain(chain, branch, depth + 1)),
            (Target::Goto(chain), _) => returned.extend(self.chain(chain, branch, depth + 1)),
            (_, Effect::Return) => returned.push(branch),
            (_, Effect::Accept | Effect::Dnat(_) | Effect::Snat(_)) => self.end(branch, Outcome::Passed),
            (_, Effect::Drop) => self.end(branch, Outcome::Dropped),
            (_, Effect::Reject { .. }) => self.end(branch, Outcome::Rejected),
            (_, Effect::Unknown) => self.end(branch, Outcome::Unknown(Obstacle::Target)),
            (_, Effect::Jump(_) | Effect::Mark { .. } | Effect::NoTrack | Effect::None) => staying.push(branch),
        }
        Branch::join(staying, probability)
    }

    fn end(&mut self, branch: Branch<'d>, outcome: Outcome) {
        self.ended.push(Branch { outcome, ..branch });
    }
}

fn assume<'d>(mut branch: Branch<'d>, rule: RuleRef<'d>, questions: &[Question<'d>], matches: bool) -> Branch<'d> {
    if !matches && branch.assumptions.len() >= MAX_ASSUMPTIONS {
        return branch;
    }
    branch.assumptions.push(Assumption::Rule { rule, questions: questions.to_vec(), matches });
    // When several matches together fail, none of them is known to.
    for question in questions.iter().filter(|_| matches || questions.len() == 1) {
        if let Question::Basic(option) = question {
            branch.memory.answers.push((RuleOption { is_negated: false, ..*option }, matches != option.is_negated));
        }
    }
    branch
}
