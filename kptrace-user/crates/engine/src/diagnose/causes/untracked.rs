use model::{
    event::{Conntrack, RuleHit},
    facts::rules::{Action, Backend, ChainId, TableId},
};

use super::*;
use crate::diagnose::decision::Decision;

pub fn find(case: &Case) -> Option<Cause> {
    let intent = case.untranslated()?;
    let event = case.transmission.request.bare().find(|event| event.conntrack == Conntrack::Untracked)?;
    let is_candidate = |hit: &RuleHit| hit.table.backend == Backend::Nftables || hit.table.name == "raw";
    let rule = Decision::for_syn(case.transmission.hits, case.facts, is_candidate, |action| *action == Action::NoTrack);
    let chain = rule.as_ref().map(|rule| rule.id.chain.table.chain(rule.base_chain())).or_else(|| raw_chain(case));
    let summary = format!(
        "A notrack rule exempts this SYN from conntrack, so the nat chains never ran and {} could not translate it.",
        intent.service.name
    );
    let advice = "Keep this port out of the notrack rule: a Service needs conntrack.".to_owned();
    let fix = chain.map_or_else(|| Fix::new(&advice), |chain| case.allow(&chain, event, advice.clone()));
    let cause = Cause::new(CauseCode::Untracked, summary)
        .because("The packet was marked untracked, and has no conntrack entry.");
    Some(cause.also(rule.map(|rule| format!("It matched {}.", rule.name()))).fix(fix))
}

/// The raw chain that has such a rule, where no trace named it.
fn raw_chain(case: &Case) -> Option<ChainId> {
    let backends = case.facts.backends(case.family())?.iter().filter(|backend| **backend != Backend::Nftables);
    backends.map(|backend| TableId::new(*backend, case.family(), "raw").chain(case.nat_hook().name())).find(|id| {
        let chain = case.facts.chain(id.clone()).and_then(Option::as_ref);
        chain.is_some_and(|chain| chain.rules.iter().any(|rule| rule.action == Action::NoTrack))
    })
}
