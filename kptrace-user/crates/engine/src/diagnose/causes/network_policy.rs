use model::{facts::hook_query::Port, text};

use super::*;
use crate::diagnose::{hook_query, words};

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Netfilter, find)];

fn find(case: &Case) -> Option<Cause> {
    let (dropped, verdict) = (case.netfilter_drop()?, case.verdict.as_ref()?);
    let output = dropped.before.and_then(|before| before.output.as_ref());
    let routed = || if case.sees_hooks() { Port::Unknown } else { hook_query::routed_port(case, dropped) };
    let output = output.map(|device| device.name.clone()).or_else(|| match routed() {
        Port::Plain(name) | Port::Bridge(name) => Some(name),
        Port::Absent | Port::Unknown => None,
    });
    let plugin = verdict.policy_enforcer(output.as_deref().unwrap_or_default())?;
    let source = dropped.seen.request_tuple().source.ip;
    let is_client = source == case.client().ip;
    let source = words::ip(source, "the client");
    let summary = format!(
        "A network policy, enforced by {plugin}, stops the {} between {source} and {}.",
        dropped.packet_name(),
        case.target_name()
    );
    let seen_as = if is_client && case.intent.as_ref().is_none_or(|intent| intent.wants_translation()) {
        format!("The policy saw the source {source}.")
    } else {
        format!(
            "The policy saw the source {source}, which after a NodePort's SNAT is a node's address and not the client's."
        )
    };
    let scope =
        case.intent.as_ref().map_or("-A".into(), |intent| format!("-n {}", text::word(&intent.service.name.namespace)));
    let fix = Fix::new(format!(
        "Allow {source} to reach TCP port {} in the policy that selects the pod: kubectl {scope} get networkpolicies",
        case.target().port
    ));
    let cause =
        Cause::new(CauseCode::NetworkPolicy, Certainty::observed_if(verdict.is_observed()), summary).at(dropped);
    Some(cause.also(words::verdict_evidence(case)).also((!case.is_predicted()).then_some(seen_as)).fix(fix))
}
