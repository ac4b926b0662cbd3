use model::{
    facts::{cluster::Role, rules::Treatment},
    text,
};
use rules::owner::kube_proxy::{NatChain, Refusal};

use super::*;
use crate::diagnose::words;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::ServiceMatch, find)];

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let dropped = case.netfilter_drop().filter(|dropped| dropped.direction() == Direction::Request);
    if case.transmission.dnat.is_some() || dropped.is_none() {
        return None;
    }
    let (intent, client) = (case.intent.as_ref()?, case.client().ip);
    let excluding = intent.port.filter(|port| !client.is_unspecified() && port.excludes(client));
    let is_range_rule = case.verdict.as_ref().is_some_and(|verdict| verdict.refusal() == Some(Refusal::SourceRange));
    // An excluded client is never translated, whichever rule then happens to drop it.
    let is_past_the_rules = case.verdict.is_none() || case.untranslated().is_some();
    let is_left_in_range_chain = || {
        intent.role != Role::NodePort
            && case.untranslated().is_some()
            && case.has_met(NatChain::SourceRanges)
            && case.entry().is_some_and(|entry| entry.treatment == Treatment::Translate)
    };
    if !(is_range_rule || excluding.is_some() && is_past_the_rules || is_left_in_range_chain()) {
        return None;
    }
    let summary = format!(
        "The client {} is outside the loadBalancerSourceRanges of {}, so kube-proxy drops its {request} before DNAT.",
        words::ip(client, "of this path"),
        intent.service.name
    );
    let fix = Fix::new(format!(
        "If this client should be let in, add its network to spec.loadBalancerSourceRanges: {}",
        intent.kubectl("edit")
    ));
    let cause = Cause::new(
        CauseCode::SourceRange,
        Certainty::observed_if(is_range_rule && case.is_verdict_observed()),
        summary,
    );
    let cause = dropped.into_iter().fold(cause, Cause::at).also(words::verdict_evidence(case));
    Some(
        cause
            .also(excluding.map(|port| format!("The Service admits only {}.", text::list(&port.source_ranges))))
            .fix(fix),
    )
}
