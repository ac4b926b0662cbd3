//! Works out what netfilter programs would have shown, where there are none: before Linux 6.4, or
//! beside an NFQUEUE. A packet is then seen only as it arrives, leaves or is dropped.

use model::{
    event::{Conntrack, Place, RuleHit, TracedPacket},
    facts::rules::Backend,
    net::{Address, Hook},
};

use rules::owner::kube_proxy;

use super::{case::Case, format_1};
use crate::{
    attempt::PacketDrop,
    diagnose::{hook_query, inference},
};

/// The hook on which netfilter dropped the packet, by the deciding rule or because no other fits.
pub fn work_out_hook(case: &Case, dropped: PacketDrop) -> Option<Hook> {
    let places = inference::places(case, dropped);
    let Some(verdict) = &case.verdict else {
        return if let [only] = places[..] { only } else { None };
    };
    if verdict.backend() != Backend::Nftables {
        return Hook::ALL.into_iter().find(|hook| hook.name() == verdict.base_chain());
    }
    match verdict.is_traced() {
        true => inference::find_suspects(&case.for_detail(), dropped).find(verdict)?.hook,
        false => case.suspects.find(verdict)?.hook,
    }
}

/// Whether the SYN was never seen after its arrival, so that nothing shows where it was bound.
pub fn has_vanished(case: &Case) -> bool {
    let last = case.transmission.request.on_node().next_back();
    !case.sees_hooks() && last.is_some_and(|last| last.place == Place::Received)
}

/// Whether the packet passed the last hook, and no tracepoint then saw it leave or be dropped.
pub fn ends_after_postrouting(case: &Case) -> bool {
    case.transmission.last_path().last().is_some_and(|last| last.place == Place::Passed(Hook::Postrouting))
}

/// Whether the SYN is known to have got past the place of the nat chains.
pub fn is_past_nat(case: &Case) -> bool {
    let Some(last) = case.transmission.request.bare().next_back() else { return false };
    let is_answered_here = case.transmission.reply.is_made_on_node();
    match &last.place {
        Place::Received => is_answered_here,
        // Only the raw table and the first part of mangle come before both conntrack and nat.
        Place::Dropped(_) if case.netfilter_drop().is_some() => match case.hook {
            Some(Hook::Input | Hook::Forward | Hook::Postrouting) => true,
            Some(Hook::Prerouting) => false,
            Some(Hook::Output) | None => last.conntrack != Conntrack::None,
        },
        // With the kernel's addresses hidden, a drop without a reason may be netfilter's too.
        Place::Dropped(drop) => {
            let is_known = || drop.reason.is_some() || case.facts.function(drop.location).known().is_some();
            is_answered_here || last.conntrack != Conntrack::None && is_known()
        }
        _ => true,
    }
}

/// Whether the nat chains would have done something else with the SYN, had they run.
pub fn has_skipped_nat(case: &Case) -> bool {
    let mut states = case.assessment.transmissions.iter().flat_map(|it| it.request.bare()).map(|seen| seen.conntrack);
    if states.any(|state| matches!(state, Conntrack::New | Conntrack::Untracked)) || !is_past_nat(case) {
        return false;
    }
    let Some(proxy) = case.proxy().filter(|proxy| proxy.hooked.contains(&case.nat_hook())) else { return false };
    // The nat chains never run for a SYN that is sent again.
    let hits =
        case.assessment.transmissions[0].hits.iter().filter(|hit| matches!(hit.packet, TracedPacket::Syn { .. }));
    if proxy.backend != Backend::IptablesLegacy && hits.clone().next().is_some() {
        // A base chain that runs leaves a trace, if only of its policy.
        let is_nat = |hit: &RuleHit| {
            hit.table.name == "nat" || hit.table.name == kube_proxy::TABLE && kube_proxy::is_in_nat(&hit.base_chain)
        };
        return !hits.clone().any(is_nat);
    }
    let is_left_out =
        format_1::applies(case) && proxy.backend == Backend::Nftables || format_1::may_be_translated_natively(case);
    !is_left_out && defies_nat_rules(case).unwrap_or(false)
}

fn defies_nat_rules(case: &Case) -> Option<bool> {
    let leads_to = |target: Address| {
        let evaluation = hook_query::evaluate_dnat(case, target).filter(|evaluation| evaluation.gaps.is_empty())?;
        Some(!evaluation.findings.is_empty())
    };
    match case.transmission.dnat {
        Some(target) => Some(!leads_to(target)?),
        None => leads_to(case.intent.as_ref()?.port?.usable_endpoints().next()?.address),
    }
}
