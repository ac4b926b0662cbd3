//! Works out what netfilter programs would have shown, where there are none: before Linux 6.4, or
//! beside an NFQUEUE. A packet is then seen only as it arrives, leaves or is dropped.

use model::{
    event::{Conntrack, Place, RuleHit, TracedPacket},
    facts::rules::{Action, Backend},
    net::{Address, Hook},
};

use super::case::Case;
use crate::attempt::PacketDrop;

impl Case<'_> {
    /// The hook on which netfilter dropped the packet, by the deciding rule or because no other fits.
    pub fn work_out_hook(&self, dropped: PacketDrop) -> Option<Hook> {
        let places = self.places(dropped);
        let Some(verdict) = &self.verdict else {
            return if let [only] = places[..] { only } else { None };
        };
        if verdict.backend() != Backend::Nftables {
            return Hook::ALL.into_iter().find(|hook| hook.name() == verdict.base_chain());
        }
        let family = dropped.seen.outermost().source.family();
        let has_it = |hook: &Hook| {
            let mut findings = self.facts.hazards((family, Some(*hook))).into_iter().flatten().map(|it| &it.finding);
            findings.any(|it| it.excerpt.chain.table == verdict.id.chain.table && it.trail[0] == verdict.base_chain())
        };
        places.into_iter().flatten().find(has_it)
    }

    /// Whether the SYN was never seen after its arrival, so that nothing shows where it was bound.
    pub fn has_vanished(&self) -> bool {
        let last = self.transmission.request.on_node().next_back();
        !self.start.setup.hooks && last.is_some_and(|last| last.place == Place::Received)
    }

    /// Whether the packet passed the last hook, and no tracepoint then saw it leave or be dropped.
    pub fn ends_after_postrouting(&self) -> bool {
        self.transmission.last_path().last().is_some_and(|last| last.place == Place::Passed(Hook::Postrouting))
    }

    /// Whether the SYN is known to have got past the place of the nat chains.
    pub fn is_past_nat(&self) -> bool {
        let Some(last) = self.transmission.request.bare().next_back() else { return false };
        let is_answered_here = self.transmission.reply.is_made_on_node();
        match &last.place {
            Place::Received => is_answered_here,
            // Only the raw table and the first part of mangle come before both conntrack and nat.
            Place::Dropped(_) if self.netfilter_drop().is_some() => match self.hook {
                Some(Hook::Input | Hook::Forward | Hook::Postrouting) => true,
                Some(Hook::Prerouting) => false,
                Some(Hook::Output) | None => last.conntrack != Conntrack::None,
            },
            // With the kernel's addresses hidden, a drop without a reason may be netfilter's too.
            Place::Dropped(drop) => {
                let is_known = || drop.reason.is_some() || self.facts.function(drop.location).is_some();
                is_answered_here || last.conntrack != Conntrack::None && is_known()
            }
            _ => true,
        }
    }

    /// Whether the nat chains would have done something else with the SYN, had they run.
    pub fn has_skipped_nat(&self) -> bool {
        let mut states =
            self.assessment.transmissions.iter().flat_map(|it| it.request.bare()).map(|seen| seen.conntrack);
        if states.any(|state| matches!(state, Conntrack::New | Conntrack::Untracked)) || !self.is_past_nat() {
            return false;
        }
        let Some(proxy) = self.proxy().filter(|proxy| proxy.hooked.contains(&self.nat_hook())) else { return false };
        // The nat chains never run for a SYN that is sent again.
        let hits =
            self.assessment.transmissions[0].hits.iter().filter(|hit| matches!(hit.packet, TracedPacket::Syn { .. }));
        if proxy.backend != Backend::IptablesLegacy && hits.clone().next().is_some() {
            // A base chain that runs leaves a trace, if only of its policy.
            let is_nat = |hit: &RuleHit| hit.table.name == "nat" || hit.base_chain.starts_with("nat-");
            return !hits.clone().any(is_nat);
        }
        proxy.backend != Backend::Nftables && self.defies_nat_rules().unwrap_or(false)
    }

    fn defies_nat_rules(&self) -> Option<bool> {
        let native = self.facts.hazards((self.family(), Some(self.nat_hook())))?;
        if native.iter().any(|hazard| matches!(hazard.action, Action::Dnat(_) | Action::NoTrack | Action::Divert)) {
            return Some(false);
        }
        let leads_to = |target: Address| {
            let evaluation = self.evaluate_dnat(target).filter(|evaluation| evaluation.gaps.is_empty())?;
            Some(!evaluation.findings.is_empty())
        };
        match self.transmission.dnat {
            Some(target) => Some(!leads_to(target)?),
            None => leads_to(self.intent.as_ref()?.port?.usable_endpoints().next()?.address),
        }
    }
}
