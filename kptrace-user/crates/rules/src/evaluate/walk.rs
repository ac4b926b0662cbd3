//! Follows a packet through one base chain, and the chains that it leads to.

use model::net::Hook;

use super::{
    Assumption, Branch, Effect, Obstacle, Outcome, Packet, Question, RuleRef, Step, Truth, action,
    matches::{Applicable, Context},
};
use crate::{
    BaseChain, Chain, Extent, Ruleset, Table, iptables,
    rule::{Action, Clause, Expression, SetRef, Test},
};

/// An evaluation splits no more often than this. A branch that would split again ends as unknown.
pub const MAX_BRANCHES: usize = 5_000;
/// A hundred passes over the largest dumps, which takes about a second.
const MAX_RULES_TRIED: usize = 20_000_000;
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
    /// Outside nat, on the client's address or port.
    client_splits: usize,
}

impl Budget {
    pub fn new() -> Self {
        Self { splits: MAX_BRANCHES - 1, rules: MAX_RULES_TRIED, client_splits: usize::MAX }
    }

    /// For a caller who can ask again with the client's address, which is cheaper than a branch for each
    /// rule of a block list.
    pub fn for_any_client() -> Self {
        Self { client_splits: MAX_ASSUMPTIONS, ..Self::new() }
    }

    /// A copy of `branch` to send the other way. At the limit there is none, and `branch` ends.
    pub fn split<'d>(&mut self, branch: &mut Branch<'d>) -> Option<Branch<'d>> {
        if self.splits == 0 || self.client_splits == 0 {
            branch.outcome = Outcome::Unknown(Obstacle::Limit);
            return None;
        }
        self.splits -= 1;
        Some(branch.clone())
    }
}

/// Whether the chain of `start` accepts the packet on every way through it.
pub fn always_accepts(rules: &Ruleset, start: RuleRef, hook: Hook, packet: Packet) -> bool {
    let budget = &mut Budget::new();
    let mut walk = Walk::new(rules, start.table, start.base, budget);
    walk.chain(start.chain, Branch::start(hook, packet), 0).is_empty()
        && walk.ended.iter().all(|branch| branch.outcome == Outcome::Passed)
}

pub struct Walk<'d, 'b> {
    rules: &'d Ruleset,
    table: &'d Table,
    base: &'d BaseChain,
    budget: &'b mut Budget,
    /// The branches that have had this base chain's verdict, or could not be followed.
    ended: Vec<Branch<'d>>,
}

/// A rule that a branch is in.
struct Visit<'d, 'v> {
    rule: RuleRef<'d>,
    depth: usize,
    /// The branches that leave its chain without a verdict.
    returned: &'v mut Vec<Branch<'d>>,
    /// Those that go on to the next rule.
    staying: Vec<Branch<'d>>,
}

impl<'d, 'b> Walk<'d, 'b> {
    pub fn new(rules: &'d Ruleset, table: &'d Table, base: &'d BaseChain, budget: &'b mut Budget) -> Self {
        Self { rules, table, base, budget, ended: Vec::new() }
    }

    /// Every way through the base chain, with its policy for the packets that no rule decides.
    pub fn run(mut self, mut branch: Branch<'d>) -> Vec<Branch<'d>> {
        branch.table = &self.table.name;
        let Some(chain) = self.table.chain(&self.base.name).filter(|_| self.table.extent <= Extent::CutOff) else {
            return vec![Branch { outcome: Outcome::Unknown(Obstacle::MissingRules), ..branch }];
        };
        let (effect, outcome) =
            if chain.drops_by_policy { (Effect::Drop, Outcome::Dropped) } else { (Effect::Accept, Outcome::Passed) };
        for mut branch in self.chain(chain, branch, 0) {
            branch.steps.push(Step { hook: branch.hook, rule: self.place(chain, chain.rules.len()), effect });
            self.end(branch, outcome);
        }
        self.ended
    }

    fn place(&self, chain: &'d Chain, index: usize) -> RuleRef<'d> {
        RuleRef { table: self.table, base: self.base, chain, index }
    }

    /// Gives the branches that leave the chain without a verdict.
    fn chain(&mut self, chain: &'d Chain, branch: Branch<'d>, depth: usize) -> Vec<Branch<'d>> {
        let mut returned = Vec::new();
        // Each branch that is still in this chain, with the index of its next rule.
        let mut pending = vec![(branch, 0)];
        while let Some((branch, start)) = pending.pop() {
            let limit = if depth < MAX_DEPTH && branch.steps.len() < MAX_STEPS { self.budget.rules } else { 0 };
            let (rest, context) = (&chain.rules[start..], Context::new(self.rules, self.table, &branch));
            let found = (rest.iter().take(limit).enumerate())
                .find_map(|(offset, rule)| Some((offset, context.decide(&rule.clauses[0].matches)?)));
            self.budget.rules -= found.as_ref().map_or(rest.len().min(limit), |(offset, _)| offset + 1);
            match found {
                Some((offset, applicable)) => {
                    let (rule, probability) = (self.place(chain, start + offset), branch.probability);
                    let mut visit = Visit { rule, depth, returned: &mut returned, staying: Vec::new() };
                    self.clause(&mut visit, &rest[offset].clauses, &applicable, branch);
                    let staying = Branch::join(visit.staying, probability);
                    pending.extend(staying.into_iter().rev().map(|branch| (branch, start + offset + 1)));
                }
                None if limit < rest.len() => self.end(branch, Outcome::Unknown(Obstacle::Limit)),
                None if !chain.is_whole => self.end(branch, Outcome::Unknown(Obstacle::MissingRules)),
                None => returned.push(branch),
            }
        }
        returned
    }

    /// `applicable` is what the matches of the first of `clauses` come to.
    fn clause(
        &mut self,
        visit: &mut Visit<'d, '_>,
        clauses: &'d [Clause],
        applicable: &Applicable<'d>,
        mut branch: Branch<'d>,
    ) {
        let Applicable { open, chance } = applicable;
        if clauses.iter().all(|clause| clause.action == Action::None) && (!open.is_empty() || *chance < 1.0) {
            return visit.staying.push(branch);
        }
        if !open.is_empty() {
            self.budget.client_splits -= usize::from(
                self.budget.client_splits > 0 && !self.base.is_nat && open.iter().any(Question::is_about_ends),
            );
            visit.staying.extend(self.budget.split(&mut branch).map(|other| assume(other, visit.rule, open, false)));
            branch = assume(branch, visit.rule, open, true);
        }
        if *chance < 1.0
            && let Some(other) = self.budget.split(&mut branch)
        {
            visit.staying.push(Branch { probability: other.probability * (1.0 - chance), ..other });
            branch.probability *= chance;
        }
        match &clauses[0].action {
            _ if branch.outcome != Outcome::Passed => self.ended.push(branch),
            Action::Map { key, map } => self.map(visit, key, map, &clauses[1..], branch),
            action => self.act(visit, action, &clauses[1..], branch),
        }
    }

    /// Follows each element that the packet's key may be.
    fn map(
        &mut self,
        visit: &mut Visit<'d, '_>,
        key: &[Expression],
        map: &'d SetRef,
        rest: &'d [Clause],
        mut branch: Branch<'d>,
    ) {
        let Some(map) = self.table.set(map) else { return self.end(branch, Outcome::Unknown(Obstacle::MissingRules)) };
        if map.is_dynamic {
            return self.act(visit, &Action::Unknown, rest, branch);
        }
        let Some(values) = Context::new(self.rules, self.table, &branch).key(key) else {
            return visit.staying.push(branch);
        };
        let fitting = map.elements.iter().map(|it| (it, it.has(&values))).filter(|(_, truth)| *truth != Truth::No);
        let fitting: Vec<_> = fitting.collect();
        let (whole, is_about_ends) = (branch.probability, key.iter().any(|part| part.reads(&Question::is_of_ends)));
        let assumption = |key| Assumption::Element { rule: visit.rule, key, is_about_ends };
        let (miss, mut has_doubts) = (assumption(None), false);
        for (element, truth) in fitting {
            let chance = key[0]
                .chance_of(element.key.first().unwrap_or(&crate::rule::Pattern::Unknown))
                .filter(|_| key.len() == 1);
            let is_last =
                chance.map_or(truth == Truth::Yes, |chance| branch.probability - whole * chance < whole * 1e-9);
            if is_last {
                return self.act(visit, &element.action, rest, branch);
            }
            let Some(mut other) = self.budget.split(&mut branch) else { return self.ended.push(branch) };
            match chance {
                Some(chance) => {
                    (other.probability, branch.probability) = (whole * chance, branch.probability - whole * chance)
                }
                None => {
                    other.assumptions.push(Assumption::Element {
                        rule: visit.rule,
                        key: Some(&element.key_text),
                        is_about_ends,
                    });
                    branch.assumptions.extend((!std::mem::replace(&mut has_doubts, true)).then(|| miss.clone()));
                }
            }
            if other.probability > 0.0 {
                self.act(visit, &element.action, rest, other);
            }
        }
        visit.staying.push(branch);
    }

    /// `rest` holds the rule's later clauses.
    fn act(&mut self, visit: &mut Visit<'d, '_>, action: &'d Action, rest: &'d [Clause], mut branch: Branch<'d>) {
        let (chain, rule) = (action.target().map(|name| self.table.chain(name)), visit.rule);
        let effect = match chain {
            // An iptables target that is not known looks like a jump.
            Some(None) if self.table.extent == Extent::Whole && rule.text().is_some_and(iptables::is_rule) => {
                Effect::Unknown
            }
            Some(None) => return self.end(branch, Outcome::Unknown(Obstacle::MissingRules)),
            _ => action::apply(action, &mut branch),
        };
        branch.steps.push(Step { hook: branch.hook, rule, effect });
        match (effect, chain.flatten()) {
            (_, Some(chain)) => {
                let back = self.chain(chain, branch, visit.depth + 1);
                (if matches!(action, Action::Goto(_)) { &mut *visit.returned } else { &mut visit.staying })
                    .extend(back);
            }
            (Effect::Return, _) => visit.returned.push(branch),
            (Effect::Accept | Effect::Dnat(_) | Effect::Snat(_), _) => self.end(branch, Outcome::Passed),
            (Effect::Drop, _) => self.end(branch, Outcome::Dropped),
            (Effect::Reject { .. }, _) => self.end(branch, Outcome::Rejected),
            (Effect::Unknown, _) => {
                // What is not understood may well do nothing.
                if *action == Action::Unknown
                    && let Some(mut other) = self.budget.split(&mut branch)
                {
                    other.steps.pop();
                    other.assumptions.push(Assumption::NoEffect(rule));
                    visit.staying.push(other);
                }
                self.end(branch, Outcome::Unknown(Obstacle::Target));
            }
            (Effect::Jump(_) | Effect::Mark { .. } | Effect::NoTrack | Effect::None, _) => {
                match rest.first().and_then(|next| Context::new(self.rules, self.table, &branch).decide(&next.matches))
                {
                    Some(applicable) if branch.steps.len() < MAX_STEPS => self.clause(visit, rest, &applicable, branch),
                    _ => visit.staying.push(branch),
                }
            }
        }
    }

    fn end(&mut self, branch: Branch<'d>, outcome: Outcome) {
        self.ended.push(Branch { outcome, ..branch });
    }
}

fn assume<'d>(mut branch: Branch<'d>, rule: RuleRef<'d>, questions: &[Question<'d>], matches: bool) -> Branch<'d> {
    let has_limit = || questions.iter().any(|question| question.of.test == Test::Limit);
    if !matches && branch.assumptions.len() >= MAX_ASSUMPTIONS * if has_limit() { 2 } else { 1 } {
        return branch;
    }
    branch.assumptions.push(Assumption::Rule { rule, questions: questions.to_vec(), matches });
    // When several matches together fail, none of them is known to.
    for question in questions.iter().filter(|_| matches || questions.len() == 1) {
        branch.memory.remember(&question.of.test, matches);
    }
    branch
}
