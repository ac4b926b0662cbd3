use model::text;
use rules::owner::Meaning;

use super::*;
use crate::diagnose::{pods, words};

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Netfilter, find)];

fn find(case: &Case) -> Option<Cause> {
    let (dropped, verdict) = (case.netfilter_drop()?, case.verdict.as_ref()?);
    let plugin = verdict.owner.filter(|_| verdict.stop(case, dropped).meaning() == Some(Meaning::NetworkPolicy))?.name;
    Some(tell(case, dropped, plugin, Certainty::observed_if(verdict.is_observed()), words::verdict_evidence(case)))
}

pub fn tell(case: &Case, dropped: PacketDrop, plugin: &str, certainty: Certainty, evidence: Option<String>) -> Cause {
    let Names { protocol, request, .. } = case.names();
    let source = dropped.seen.request_tuple().source.ip;
    let is_client = source == case.client().ip;
    let source = words::ip(source, "the client");
    let summary = format!(
        "A network policy, enforced by {plugin}, stops the {} between {source} and {}.",
        dropped.packet_name(),
        case.target_name()
    );
    let is_first_node = case.intent.as_ref().is_none_or(|intent| intent.wants_translation());
    let seen_as = if is_client && (is_first_node || pods::client_device(case).is_some()) {
        format!("The policy saw the source {source}.")
    } else {
        format!(
            "The policy saw the source {source}. If the {request} came through a NodePort, that is a node's address and not the client's."
        )
    };
    let scope =
        case.intent.as_ref().map_or("-A".into(), |intent| format!("-n {}", text::word(&intent.service.name.namespace)));
    let fix = Fix::new(format!(
        "Allow {source} to reach {protocol} port {} in the policies that select either end: kubectl get networkpolicies {scope}",
        case.target().port
    ));
    let cause = Cause::new(CauseCode::NetworkPolicy, certainty, summary).at(dropped);
    cause.also(evidence).also((!case.is_predicted()).then_some(seen_as)).fix(fix)
}
