use model::{facts::hook_query::Port, text};

use super::*;

pub fn find(case: &Case) -> Option<Cause> {
    let (dropped, verdict) = (case.netfilter_drop()?, case.verdict.as_ref()?);
    let output = dropped.before.and_then(|before| before.output.as_ref());
    let routed = || if case.start.setup.hooks { Port::Unknown } else { case.routed_port(dropped) };
    let output = output.map(|device| device.name.clone()).or_else(|| match routed() {
        Port::Plain(name) | Port::Bridge(name) => Some(name),
        Port::Absent | Port::Unknown => None,
    });
    let plugin = verdict.policy_enforcer(output.as_deref().unwrap_or_default())?;
    let source = dropped.seen.request_tuple().source.ip;
    let summary = format!(
        "A network policy, enforced by {plugin}, stops the {} between {source} and {}.",
        dropped.packet_name(),
        case.target_name()
    );
    let seen_as = if source == case.client().ip && case.intent.as_ref().is_none_or(|intent| intent.wants_translation())
    {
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
    let cause = Cause::new(CauseCode::NetworkPolicy, summary).at(dropped).observed_if(verdict.is_observed());
    Some(cause.also(case.verdict_evidence()).because(seen_as).fix(fix))
}
