//! Says why KUBE-FORWARD, which exists to accept a Service's packets, did not accept one.

use model::{
    facts::evaluation,
    net::{Hook, Mark},
};

use super::{
    Branch, Effect, MarkBits, Outcome, Packet, RuleRef, Truth,
    mark::Masked,
    rule,
    walk::{Budget, Walk},
};
use crate::save::{Chain, Dump, Extent, Table, options::options};

const KUBE_FORWARD: &str = "KUBE-FORWARD";

type NearMiss<'d> = evaluation::NearMiss<RuleRef<'d>>;

/// For a branch that ends in the filter FORWARD chain of `dump`.
pub fn near_miss<'d>(dump: &'d Dump, branch: &Branch<'d>) -> Option<NearMiss<'d>> {
    let stop = branch.decider().filter(|step| step.hook == Hook::Forward && step.rule.table == "filter")?;
    let table = dump.table("filter", branch.packet.family).filter(|table| table.extent == Extent::Whole)?;
    let chain = table.chain(KUBE_FORWARD).filter(|_| matches!(branch.outcome, Outcome::Dropped | Outcome::Rejected))?;
    if chain.rules.is_empty() {
        return Some(NearMiss::Empty);
    }
    let accepts = |mark: MarkBits| {
        let start = Branch::start(Hook::Forward, Packet { mark, ..branch.packet.clone() });
        Walk::new(dump, table, "filter", &mut Budget::new()).always_accepts(chain, start)
    };
    let mark = branch.packet.mark;
    if accepts(mark) {
        let was_entered = branch.steps.iter().any(|step| step.effect == Effect::Jump(KUBE_FORWARD));
        return (!was_entered).then(|| unreached(dump, table, branch, stop.rule));
    }
    let (accept, needed) = mark_rules(table, chain)
        .find(|(_, needed)| mark.matches(*needed) == Truth::No && accepts(mark.with(*needed)))?;
    let changes = branch.steps.iter().filter_map(|step| match step.effect {
        Effect::Mark { from, to } => Some((step.rule, from.matches(needed), to.matches(needed))),
        _ => None,
    });
    let mark = Mark(needed.value);
    match changes.rev().find(|(_, had, has)| (*had, *has) != (Truth::No, Truth::No)) {
        None => Some(NearMiss::MarkNeverSet { accept, mark }),
        Some((rule, Truth::Yes, Truth::No)) => Some(NearMiss::MarkOverwritten { mark, by: Some(rule) }),
        Some((_, _, Truth::Yes)) => Some(NearMiss::MarkOverwritten { mark, by: None }),
        Some(_) => None,
    }
}

fn unreached<'d>(dump: &Dump, table: &'d Table, branch: &Branch<'d>, stop: RuleRef<'d>) -> NearMiss<'d> {
    let jumps: Vec<RuleRef> = table.chains.iter().flat_map(|chain| rules(table, chain)).filter(leads_there).collect();
    // The packet was stopped in the jump's own chain, or in one that FORWARD had sent it to before the jump.
    let latest_in_forward = branch.steps.iter().rev().map(|step| step.rule).find(|rule| rule.chain == "FORWARD");
    let is_next = |jump: &&RuleRef| {
        let is_after = |rule: RuleRef| rule.chain == jump.chain && rule.position < jump.position;
        let test = jump.text.and_then(|text| rule::test(text, &branch.packet, Some(&dump.sets), &Vec::new()));
        (is_after(stop) || latest_in_forward.is_some_and(is_after)) && test.is_some_and(|rule| rule.open.is_empty())
    };
    match jumps.iter().find(is_next) {
        Some(&jump) => NearMiss::ComesAfter { jump },
        None => NearMiss::NotReached { jump: jumps.first().copied() },
    }
}

fn leads_there(rule: &RuleRef) -> bool {
    let mut options = rule.text.filter(|text| text.contains(KUBE_FORWARD)).into_iter().flat_map(options);
    options.any(|option| ["-j", "-g"].contains(&option.name) && option.value == KUBE_FORWARD)
}

/// The rules that ask for a mark, which is 0x4000 unless kube-proxy was told otherwise.
fn mark_rules<'d>(table: &'d Table, chain: &'d Chain) -> impl Iterator<Item = (RuleRef<'d>, Masked)> {
    rules(table, chain).filter_map(|rule| {
        let option = options(rule.text?).find(|option| option.name == "--mark" && !option.is_negated)?;
        Some((rule, Masked::parse(option.value)?))
    })
}

fn rules<'d>(table: &'d Table, chain: &'d Chain) -> impl Iterator<Item = RuleRef<'d>> {
    (0..chain.rules.len()).map(|index| RuleRef::new(table, chain, index))
}
