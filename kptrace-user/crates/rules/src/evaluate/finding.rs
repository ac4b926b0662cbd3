//! Copies a branch's deciding rule out of its dump, so that it can be kept and reported.

use model::{
    facts::{
        evaluation::{Finding, Quote},
        rules::{Backend, ChainId, Excerpt, TableId},
    },
    net::Family,
};
use smol_str::SmolStr;

use super::{Branch, Effect, RuleRef, Step, near_miss};
use crate::save::{Dump, summarize};

impl<'d> Branch<'d> {
    /// The rule of one of its steps.
    pub fn finding(&self, step: &Step<'d>, dumps: &[&'d Dump]) -> Option<Finding> {
        let (family, rule) = (self.packet.family, step.rule);
        let (dump, table) = dumps.iter().find_map(|dump| {
            Some((*dump, dump.table(rule.table, family).filter(|table| table.backend == rule.backend)?))
        })?;
        let chain = table.chain(rule.chain)?;
        let around = || Excerpt::around(&chain.rules, rule.position - 1);
        let mut texts: Vec<_> = around().map(|(position, text)| (position, text.to_string())).collect();
        if rule.text.is_none() && chain.drops_by_policy {
            texts.push((rule.position, format!("-P {} DROP", chain.name)));
        }
        let rules = around().map(|(position, text)| (position, summarize(text, table))).collect();
        let near_miss = near_miss(dump, self).filter(|_| self.decider() == Some(step));
        Some(Finding {
            excerpt: Excerpt { chain: rule.chain_id(family), position: rule.position, rules },
            texts,
            trail: self.trail(step),
            near_miss: near_miss.map(|miss| miss.map(|rule| rule.quote(family))),
        })
    }

    /// The chains by which the packet comes to a step, without those from which it has returned.
    pub fn trail(&self, step: &Step<'d>) -> Vec<SmolStr> {
        let table = |step: &Step<'d>| (step.hook, step.rule.backend, step.rule.table);
        let mut trail = vec![step.rule.chain];
        for earlier in self.steps.iter().rev().skip_while(|later| *later != step) {
            if table(earlier) == table(step) && earlier.effect == Effect::Jump(trail[trail.len() - 1]) {
                trail.push(earlier.rule.chain);
            }
        }
        // Branches that were joined may have come by different jumps, but from one base chain.
        trail.push(step.hook.name());
        trail.dedup();
        trail.into_iter().rev().map(Into::into).collect()
    }
}

impl RuleRef<'_> {
    pub fn quote(self, family: Family) -> Quote {
        let position = self.text.map(|_| self.position);
        Quote { chain: self.chain_id(family), position, text: self.text.map(Into::into) }
    }

    /// Only a pasted dump can leave its backend open, and `explain` says so.
    fn chain_id(self, family: Family) -> ChainId {
        TableId::new(self.backend.unwrap_or(Backend::IptablesNft), family, self.table).chain(self.chain)
    }
}
