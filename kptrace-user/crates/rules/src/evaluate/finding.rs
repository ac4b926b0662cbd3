//! Copies a branch's deciding rule out of its table, so that it can be kept and reported.

use model::{
    facts::{
        evaluation::{Finding, Limit, Quote},
        rules::{self, Backend, ChainId, Excerpt},
    },
    net::Family,
};
use smol_str::SmolStr;

use super::{Assumption, Branch, Effect, Outcome, RuleRef, Step};
use crate::{Chain, Ruleset, owner::kube_proxy, rule::Test};

impl<'d> Branch<'d> {
    /// The rule of one of its steps.
    pub fn finding(&self, step: &Step<'d>, rules: &'d Ruleset) -> Finding {
        let (family, rule) = (self.packet.family, step.rule);
        let is_verdict = self.decider() == Some(step) && self.outcome != Outcome::Passed;
        let near_miss = is_verdict.then(|| kube_proxy::near_miss(rules, self)).flatten();
        let (excerpt, texts) = rule.chain.excerpt(rule.chain_id(family), rule.index);
        Finding {
            excerpt,
            texts,
            trail: self.trail(step),
            near_miss: near_miss.map(|miss| miss.map(|rule| rule.quote(family))),
            limit: is_verdict.then(|| self.limit()).flatten(),
        }
    }

    /// The rules that exempt it from conntrack, or end a nat chain without translating it.
    pub fn exemptions(&self, rules: &'d Ruleset) -> Vec<Finding> {
        let is_translated = self.steps.iter().any(|step| matches!(step.effect, Effect::Dnat(_)));
        let exempts = |step: &&Step| match step.effect {
            Effect::NoTrack => true,
            Effect::Accept | Effect::Return => step.rule.base.is_nat && step.rule.rule().is_some() && !is_translated,
            _ => false,
        };
        self.steps.iter().filter(exempts).map(|step| self.finding(step, rules)).collect()
    }

    /// The first rule that accepts it by its protocol and port.
    pub fn accept_by_port(&self, rules: &'d Ruleset) -> Option<Finding> {
        let names_port = |rule: rules::Rule| rule.protocol.is_some() && !rule.ports.is_empty();
        let accepts = self.steps.iter().filter(|step| step.effect == Effect::Accept && !step.rule.base.is_nat);
        let mut by_port = accepts.filter(|step| step.rule.rule().is_some_and(|rule| names_port(rule.summary())));
        by_port.next().map(|step| self.finding(step, rules))
    }

    /// Those that it enters in iptables' nat table.
    pub fn nat_chains(&self) -> Vec<SmolStr> {
        let in_nat = self.steps.iter().filter(|step| step.rule.table.name == "nat");
        in_nat
            .filter_map(|step| if let Effect::Jump(chain) = step.effect { Some(chain.into()) } else { None })
            .collect()
    }

    /// The last limit on a rate or a count that the packet's way turns on.
    fn limit(&self) -> Option<Limit> {
        self.assumptions.iter().rev().find_map(|assumption| {
            let Assumption::Rule { rule, questions, .. } = assumption else { return None };
            let question = questions.iter().find(|question| question.of.test == Test::Limit)?;
            Some(Limit { rule: rule.quote(self.packet.family), words: question.of.text.to_string() })
        })
    }

    /// The chains by which the packet comes to a step, without those from which it has returned.
    pub fn trail(&self, step: &Step<'d>) -> Vec<SmolStr> {
        let mut trail = vec![step.rule.chain.name.as_str()];
        for earlier in self.steps.iter().rev().skip_while(|later| *later != step) {
            if std::ptr::eq(earlier.rule.base, step.rule.base) && earlier.effect == Effect::Jump(trail[trail.len() - 1])
            {
                trail.push(&earlier.rule.chain.name);
            }
        }
        // Branches that were joined may have come by different jumps, but from one base chain.
        trail.push(&step.rule.base.name);
        trail.dedup();
        trail.into_iter().rev().map(Into::into).collect()
    }
}

impl Chain {
    /// A rule among its neighbours, and their text by position.
    pub fn excerpt(&self, id: ChainId, index: usize) -> (Excerpt, Vec<(usize, String)>) {
        let around = || Excerpt::around(&self.rules, index);
        let mut texts: Vec<_> = around().map(|(position, rule)| (position, rule.text.to_string())).collect();
        if index == self.rules.len() && self.drops_by_policy {
            let is_native = id.table.backend == Backend::Nftables;
            texts.push((index + 1, if is_native { "policy drop".into() } else { format!("-P {} DROP", self.name) }));
        }
        let rules = around().map(|(position, rule)| (position, rule.summary())).collect();
        (Excerpt { chain: id, position: index + 1, rules, since: None }, texts)
    }
}

impl RuleRef<'_> {
    pub fn quote(self, family: Family) -> Quote {
        Quote { chain: self.chain_id(family), position: self.position(), text: self.text().map(Into::into) }
    }

    pub fn chain_id(self, family: Family) -> ChainId {
        self.table.id(family, &self.base.name).chain(&self.chain.name)
    }
}
