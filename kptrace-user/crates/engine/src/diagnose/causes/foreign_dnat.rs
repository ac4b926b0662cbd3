use model::{
    facts::rules::{Backend, Treatment},
    net::Address,
    text,
};
use rules::owner::{kube_proxy, raw};

use super::*;
use crate::diagnose::{allow, decision::Decision, format_1, hook_query, ipvs, words};

pub const FINDERS: &[Finder] = &[Finder::misdirects(Stage::Translation, find)];

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let (target, intent) = (case.transmission.dnat?, case.intent.as_ref().filter(|intent| intent.wants_translation())?);
    if intent.endpoint(target).is_some() || case.translation.as_ref().is_some_and(|rule| rule.is_kube_proxys()) {
        return None;
    }
    // With no rules of kube-proxy's for it, another proxy may be the Service's own.
    let entry = case.entry();
    if entry.is_none() && (ipvs::virtual_service(case).is_none() || ipvs::balancer(case).is_some()) {
        return None;
    }
    if case.translation.is_none() && (*case.facts.proxy_targets(target).known()? || case.has_met_old_entry()) {
        return None;
    }
    // kube-proxy's own rule may have gone since, with its endpoint.
    if case.translation.is_none() && has_no_foreign_rule(case, target) {
        return None;
    }
    let target = words::address(target);
    let who = case.translation.as_ref().map_or("a rule that is not kube-proxy's".into(), |rule| rule.name());
    let summary =
        format!("The {request} was meant for {}, but {who} translated it first, to {target}.", intent.service.name);
    let advice = format!(
        "Two things claim port {}: move one of them to another port, or remove that rule.",
        case.destination().port
    );
    let fix = match &case.translation {
        Some(rule)
            if rule.backend() != Backend::Nftables
                && entry.is_some_and(|entry| entry.treatment == Treatment::Translate) =>
        {
            // An accept ends only this nat chain, and another backend's then has its turn.
            let target = if case.proxy()?.backend == rule.backend() { kube_proxy::SERVICES } else { "ACCEPT" };
            let jump = format!("-p {} --dport {} -j {target}", case.protocol(), case.destination().port);
            let fix = Fix::new(format!("{advice} Until then, this gives the port to the Service."));
            allow::insert_iptables(case, fix, &rule.id.chain.table.chain(rule.base_chain()), &jump)
                .lasting(raw::UNTIL_RELOAD)
        }
        _ => Fix::new(advice),
    };
    let endpoints = intent
        .port
        .filter(|port| port.endpoints.is_some())
        .map(|port| text::list(port.usable_endpoints().map(|endpoint| endpoint.address)));
    let cause = Cause::new(
        CauseCode::ForeignDnat,
        Certainty::observed_if(case.translation.as_ref().is_some_and(Decision::is_traced)),
        summary,
    );
    Some(
        cause
            .because(endpoints.map_or_else(
                || format!("The Service's own rules exist and did not choose {target}."),
                |list| format!("The Service's endpoints are {list}."),
            ))
            .also(case.translation.is_none().then(|| format!("No rule of kube-proxy's translates to {target}.")))
            .fix(fix),
    )
}

/// Whether all the rules were read, and none of anyone else's can have made this translation.
fn has_no_foreign_rule(case: &Case, target: Address) -> bool {
    !format_1::may_be_translated_natively(case)
        && hook_query::evaluate_dnat(case, target).is_some_and(|evaluation| {
            evaluation.gaps.is_empty() && evaluation.findings.iter().all(|it| Decision::inferred(it).is_kube_proxys())
        })
}
