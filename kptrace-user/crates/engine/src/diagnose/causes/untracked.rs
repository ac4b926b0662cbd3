use model::{
    event::Conntrack,
    facts::rules::{Action, Backend, ChainId, TableId, Treatment},
};

use rules::owner::Opening;

use super::*;
use crate::diagnose::allow;

pub const FINDERS: &[Finder] = &[Finder::misdirects(Stage::Conntrack, find)];

fn find(case: &Case) -> Option<Cause> {
    let intent = case.untranslated()?;
    let event = case.transmission.request.bare().find(|event| event.conntrack == Conntrack::Untracked)?;
    let is_candidate = |table: &TableId, _: &str| table.backend == Backend::Nftables || table.name == "raw";
    let rule = case.matched_rule(is_candidate, |action| *action == Action::NoTrack);
    let chain = rule.as_ref().map(|rule| rule.id.chain.table.chain(rule.base_chain())).or_else(|| raw_chain(case));
    let summary = format!(
        "A notrack rule exempts this SYN from conntrack, so the nat chains never ran and {} could not translate it.",
        intent.service.name
    );
    let advice = "Keep this port out of the notrack rule: a Service needs conntrack.".to_owned();
    let accept = chain.map(|chain| allow::accept_first(case, &chain, event, Some(case.nat_hook())));
    let fix = Opening { advice, ..accept.unwrap_or_default() }.into();
    let cause = Cause::new(CauseCode::Untracked, Certainty::Observed, summary)
        .also((!case.is_predicted()).then(|| "The packet was marked untracked, and has no conntrack entry.".into()));
    let is_empty = case.entry().is_some_and(|entry| entry.treatment == Treatment::NoEndpoints);
    let cause = cause
        .also(is_empty.then(|| "The Service also has no ready endpoint, so it fails until that is mended too.".into()));
    Some(cause.also(rule.map(|rule| format!("It matched {}.", rule.name()))).fix(fix))
}

/// The raw chain that has such a rule, where neither a trace nor the evaluator named it.
fn raw_chain(case: &Case) -> Option<ChainId> {
    let backends = case.facts.backends(case.family()).known()?.iter().filter(|backend| **backend != Backend::Nftables);
    backends.map(|backend| TableId::new(*backend, case.family(), "raw").chain(case.nat_hook().name())).find(|id| {
        let chain = case.facts.chain(id.clone()).known().and_then(Option::as_ref);
        chain.is_some_and(|chain| chain.rules.iter().any(|rule| rule.action == Action::NoTrack))
    })
}
