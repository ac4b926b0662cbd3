use super::*;
use crate::text;

pub fn find(case: &Case) -> Option<Cause> {
    let (fall, verdict) = (case.netfilter_fall()?, case.verdict.as_ref()?);
    let output = fall.before.and_then(|before| before.output.as_ref());
    let plugin = verdict.policy_enforcer(output.map_or("", |device| &device.name))?;
    let source = fall.seen.request_tuple().source.ip;
    let summary = format!(
        "A network policy, enforced by {plugin}, stops the {} between {source} and {}.",
        fall.packet_name(),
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
    let cause = Cause::new(CauseCode::NetworkPolicy, summary).at(fall).observed_if(verdict.is_traced());
    Some(cause.also(case.verdict_evidence()).because(seen_as).fix(fix))
}
