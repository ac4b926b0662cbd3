//! Says why KUBE-FORWARD, which exists to accept a Service's packets, did not accept one.

use model::{
    facts::evaluation,
    net::{Hook, Mark},
};

use super::FORWARD;
use crate::{
    Chain, Extent, Ruleset, Truth,
    evaluate::{Branch, Effect, MarkBits, Outcome, Packet, RuleRef, always_accepts, is_sure_to_match},
    rule::{Field, Test},
};

type NearMiss<'d> = evaluation::NearMiss<RuleRef<'d>>;

/// For a branch that ends in the FORWARD chain of a filter table.
pub fn near_miss<'d>(rules: &'d Ruleset, branch: &Branch<'d>) -> Option<NearMiss<'d>> {
    let stop = branch.decider().filter(|_| matches!(branch.outcome, Outcome::Dropped | Outcome::Rejected))?.rule;
    let is_in_forward = stop.base.name == Hook::Forward.name() && stop.table.name == "filter";
    let chain = (is_in_forward && stop.table.extent == Extent::Whole).then(|| stop.table.chain(FORWARD))??;
    let Some(first) = rules_of(stop, chain).next() else { return Some(NearMiss::Empty) };
    let accepts =
        |mark: MarkBits| always_accepts(rules, first, Hook::Forward, Packet { mark, ..branch.packet.clone() });
    let mark = branch.packet.mark;
    if accepts(mark) {
        let was_entered = branch
            .steps
            .iter()
            .any(|step| std::ptr::eq(step.rule.table, stop.table) && step.effect == Effect::Jump(FORWARD));
        return (!was_entered).then(|| unreached(rules, branch, stop));
    }
    let (accept, needed) = rules_of(stop, chain)
        .filter_map(|rule| Some((rule, needed_mark(rule)?)))
        .find(|(_, needed)| mark.has(*needed) == Truth::No && accepts(mark.with(*needed)))?;
    let changes = branch.steps.iter().filter_map(|step| match step.effect {
        Effect::Mark { from, to } => Some((step.rule, from.has(needed), to.has(needed))),
        _ => None,
    });
    match changes.rev().find(|(_, had, has)| (*had, *has) != (Truth::No, Truth::No)) {
        None => Some(NearMiss::MarkNeverSet { accept, mark: needed }),
        Some((rule, Truth::Yes, Truth::No)) => Some(NearMiss::MarkOverwritten { mark: needed, by: Some(rule) }),
        Some((_, _, Truth::Yes)) => Some(NearMiss::MarkOverwritten { mark: needed, by: None }),
        Some(_) => None,
    }
}

fn unreached<'d>(rules: &Ruleset, branch: &Branch<'d>, stop: RuleRef<'d>) -> NearMiss<'d> {
    // A table may have thousands of chains, so only the base chain and those of the packet's way are searched.
    let met = branch.steps.iter().map(|step| step.rule).filter(|rule| std::ptr::eq(rule.base, stop.base));
    let base = stop.table.chain(&stop.base.name);
    let near = base.into_iter().flat_map(|base| &base.rules).filter_map(|rule| stop.table.chain(rule.target()?));
    let chains = base.into_iter().chain(met.clone().map(|rule| rule.chain)).chain(near);
    let leads_there = |rule: &RuleRef| rule.rule().and_then(|rule| rule.target()) == Some(FORWARD);
    let jumps: Vec<RuleRef> = chains.flat_map(|chain| rules_of(stop, chain)).filter(leads_there).collect();
    // The packet was stopped in the jump's own chain, or in one that FORWARD had sent it to before the jump.
    let latest_in_base = met.clone().rfind(|rule| rule.chain.name == stop.base.name);
    let is_next = |jump: &&RuleRef| {
        let is_after = |rule: RuleRef| rule.chain.name == jump.chain.name && rule.index < jump.index;
        (is_after(stop) || latest_in_base.is_some_and(is_after))
            && jump.rule().is_some_and(|rule| is_sure_to_match(rules, stop.table, rule, &branch.packet))
    };
    match jumps.iter().find(is_next) {
        Some(&jump) => NearMiss::ComesAfter { jump },
        None => NearMiss::NotReached { jump: jumps.first().copied() },
    }
}

/// It is 0x4000 unless kube-proxy was told otherwise.
fn needed_mark(rule: RuleRef) -> Option<Mark> {
    rule.rule()?.matches().find_map(|it| match &it.test {
        Test::Compare { of, with, is_negated: false } if of.reads(&|field| field == Field::Mark) => {
            with.exact()?.try_into().ok().map(Mark)
        }
        _ => None,
    })
}

/// The rules of another chain in the table of `near`.
fn rules_of<'d>(near: RuleRef<'d>, chain: &'d Chain) -> impl Iterator<Item = RuleRef<'d>> {
    (0..chain.rules.len()).map(move |index| RuleRef { chain, index, ..near })
}
