//! Holds a rule that was worked out against its own packet counter, which confirms or refutes it.

use model::{
    facts::{
        counter::{Count, RulePlace},
        rules::{Backend, ChainId, TableId},
    },
    net::Hook,
};

use super::{case::Case, decision::Decision};
use crate::{
    attempt::PacketDrop,
    diagnose::{inference, ipvs},
};

/// Sets `verdict` to the rule that the suspects leave, if there is one and its counter allows it.
pub fn settle_verdict(case: &mut Case, dropped: PacketDrop) {
    let only = case.suspects.only();
    let policy = || {
        // Rules whose evaluation is still to come are not unreadable.
        let (_, chain) = (!case.facts.is_waiting()).then(|| dropping_policy(case, dropped))??;
        Some(RulePlace { chain, position: None })
    };
    let Some(place) =
        only.as_ref().map(Decision::place).or_else(policy).filter(|_| ipvs::refuser(case, dropped).is_none())
    else {
        return;
    };
    // The counter moves just before the packet is freed.
    let entered = dropped.before.map_or(case.transmission.started, |before| before.time);
    let counter = case.facts.confirmed().counter(place.clone()).known().and_then(Option::as_ref);
    case.count = counter.map(|counter| counter.between(entered, dropped.seen.time));
    case.verdict = match (only, case.count) {
        (Some(only), Some(Count::Rose)) => Some(only.confirmed_by_counter()),
        (Some(only), Some(Count::StayedTheSame)) => {
            case.suspects.findings.clear();
            case.suspects.cleared = Some(only.name());
            None
        }
        (None, Some(Count::Rose)) => Some(Decision::policy(place.chain, case.facts)),
        (only, _) => only,
    };
}

/// Where the rules have no text to evaluate, the one filter chain on the drop's possible hooks that drops by policy.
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
