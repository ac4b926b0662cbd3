//! Holds a rule that was worked out against its own packet counter, which confirms or refutes it.

use model::{
    facts::{
        counter::{Count, RulePlace},
        rules::{Backend, ChainId, TableId},
    },
    net::Hook,
};

use super::{case::Case, decision::Decision};
use crate::attempt::PacketDrop;

impl<'a> Case<'a> {
    /// Sets `verdict` to the rule that the suspects leave, if there is one and its counter allows it.
    pub fn settle_verdict(&mut self, dropped: PacketDrop) {
        let only = self.suspects.only();
        let policy = || {
            // Rules whose evaluation is still to come are not unreadable.
            let (_, chain) = (!self.facts.is_waiting()).then(|| self.dropping_policy(dropped))??;
            Some(RulePlace { chain, position: None })
        };
        let Some(place) =
            only.as_ref().map(Decision::place).or_else(policy).filter(|_| self.refuser(dropped).is_none())
        else {
            return;
        };
        // The counter moves just before the packet is freed.
        let entered = dropped.before.map_or(self.transmission.started, |before| before.time);
        let counter = self.facts.fresh().counter(place.clone()).and_then(Option::as_ref);
        self.count = counter.map(|counter| counter.between(entered, dropped.seen.time));
        self.verdict = match (only, self.count) {
            (Some(only), Some(Count::Rose)) => Some(only.confirmed_by_counter()),
            (Some(only), Some(Count::StayedTheSame)) => {
                self.suspects.findings.clear();
                self.suspects.cleared = Some(only.name());
                None
            }
            (None, Some(Count::Rose)) => Some(Decision::policy(place.chain, self.facts)),
            (only, _) => only,
        };
    }

    /// Where the rules have no text to evaluate, the one filter chain on the drop's possible hooks that drops by policy.
    pub fn dropping_policy(&self, dropped: PacketDrop) -> Option<(Hook, ChainId)> {
        let is_unrivalled = self.suspects.is_blind && self.suspects.names().is_empty();
        let family = Some(dropped.seen.outermost().source.family()).filter(|_| is_unrivalled)?;
        let backends = self.facts.backends(family)?.iter().filter(|backend| **backend != Backend::Nftables);
        let chains = self.places(dropped).into_iter().flatten().flat_map(|hook| {
            backends.clone().map(move |backend| (hook, TableId::new(*backend, family, "filter").chain(hook.name())))
        });
        let drops =
            |id: &ChainId| self.facts.chain(id.clone()).and_then(Option::as_ref).is_some_and(|it| it.drops_by_policy);
        let mut dropping = chains.filter(|(_, id)| drops(id));
        dropping.next().filter(|_| dropping.next().is_none())
    }
}
