//! Holds the rules that were worked out against their own packet counters, which confirm or refute them.

use model::{
    facts::{
        counter::{Count, RulePlace},
        rules::{Backend, ChainId, TableId},
    },
    net::Hook,
    time::Moment,
};

use super::{case::Case, decision::Decision, inference::Suspect};
use crate::{
    attempt::PacketDrop,
    diagnose::{inference, ipvs},
};

/// Clears the suspects whose counters stood still, and sets `verdict` if one remains that was there at the time.
pub fn settle_verdict(case: &mut Case, dropped: PacketDrop) {
    if ipvs::refuser(case, dropped).is_some() || !case.suspects.gaps.is_empty() {
        return;
    }
    // The counter moves just before the packet is freed.
    let (entered, facts) = (dropped.before.map_or(case.transmission.started, |before| before.time), case.facts);
    // A reading from before the rules that were evaluated may be of another rule in the same place.
    let count = |place: RulePlace, since: Option<Moment>| {
        let until = dropped.seen.time.max(since.unwrap_or_default());
        let facts = if until > dropped.seen.time { facts.at(until) } else { facts };
        facts.confirmed().counter(place).known()?.as_ref().map(|counter| counter.between(entered, until))
    };
    if case.suspects.is_blind {
        // Rules whose evaluation is still to come are not unreadable.
        let Some((_, chain)) = (!facts.is_waiting()).then(|| dropping_policy(case, dropped)).flatten() else { return };
        case.count = count(RulePlace { chain: chain.clone(), position: None }, None);
        case.verdict = (case.count == Some(Count::Rose)).then(|| Decision::policy(chain, facts));
        return;
    }
    let counted = |it: Suspect<'_>| count(Decision::inferred(it.finding).place(), it.finding.excerpt.since);
    let counts: Vec<_> = case.suspects.all.iter().map(|suspect| (*suspect, counted(*suspect))).collect();
    let (cleared, left): (Vec<_>, Vec<_>) =
        counts.into_iter().partition(|(_, count)| *count == Some(Count::StayedTheSame));
    case.suspects.cleared = cleared.iter().map(|(suspect, _)| Decision::inferred(suspect.finding).name()).collect();
    case.suspects.all = left.iter().map(|(suspect, _)| *suspect).collect();
    let was_there = |(suspect, count): &(Suspect, Option<Count>)| {
        matches!(count, Some(Count::Rose | Count::Uncounted))
            || suspect.finding.excerpt.since.is_none_or(|since| since <= entered)
    };
    if !left.iter().all(was_there) {
        (case.suspects.all, case.count) = (Vec::new(), Some(Count::NotCovered));
        case.suspects.gaps.push("any rule, since the rules changed at about that time".into());
    } else if let [(only, count)] = left[..] {
        let verdict = Decision::inferred(only.finding);
        case.verdict = Some(if count == Some(Count::Rose) { verdict.confirmed_by_counter() } else { verdict });
        case.count = count;
    }
}

/// Where the rules could not be evaluated, the one filter chain on the drop's possible hooks that drops by policy.
pub fn dropping_policy(case: &Case, dropped: PacketDrop) -> Option<(Hook, ChainId)> {
    let is_unrivalled = case.suspects.is_blind && case.suspects.names().is_empty();
    let family = Some(dropped.seen.outermost().source.family()).filter(|_| is_unrivalled)?;
    let backends = case.facts.backends(family).known()?.iter().filter(|backend| **backend != Backend::Nftables);
    let chains = inference::places(case, dropped).into_iter().flatten().flat_map(|hook| {
        backends.clone().map(move |backend| (hook, TableId::new(*backend, family, "filter").chain(hook.name())))
    });
    let drops = |id: &ChainId| {
        case.facts.chain(id.clone()).known().and_then(Option::as_ref).is_some_and(|it| it.drops_by_policy)
    };
    let mut dropping = chains.filter(|(_, id)| drops(id));
    dropping.next().filter(|_| dropping.next().is_none())
}
