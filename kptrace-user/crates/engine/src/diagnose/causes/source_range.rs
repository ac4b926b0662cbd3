use model::{facts::cluster::Role, text};

use super::*;

pub fn find(case: &Case) -> Option<Cause> {
    let dropped = case
        .netfilter_drop()
        .filter(|dropped| dropped.direction() == Direction::Request && case.transmission.dnat.is_none())?;
    let (intent, client) = (case.intent.as_ref()?, case.client().ip);
    let ranges = intent.port.filter(|port| port.role == Role::LoadBalancer).map_or(&[][..], |port| &port.source_ranges);
    let is_excluded = !ranges.is_empty() && !ranges.iter().any(|range| range.contains(&client));
    let is_range_rule = case.verdict.as_ref().is_some_and(|verdict| {
        verdict.is_kube_proxys() && verdict.chain().starts_with("firewall-")
            || matches!(verdict.chain(), "KUBE-PROXY-FIREWALL" | "KUBE-SOURCE-RANGES-FIREWALL")
    });
    // An excluded client is never translated, whichever rule then happens to drop it.
    let is_past_the_rules = case.verdict.is_none() || case.untranslated().is_some();
    if !(is_range_rule || is_excluded && is_past_the_rules) {
        return None;
    }
    let summary = format!(
        "The client {client} is outside the loadBalancerSourceRanges of {}, so kube-proxy drops its SYN before DNAT.",
        intent.service.name
    );
    let fix = Fix::new(format!(
        "If this client should be let in, add its network to spec.loadBalancerSourceRanges: {}",
        intent.kubectl("edit")
    ));
    let cause = Cause::new(CauseCode::SourceRange, summary)
        .at(dropped)
        .observed_if(is_range_rule && case.is_verdict_observed())
        .also(case.verdict_evidence());
    Some(cause.also(is_excluded.then(|| format!("The Service admits only {}.", text::list(ranges)))).fix(fix))
}
