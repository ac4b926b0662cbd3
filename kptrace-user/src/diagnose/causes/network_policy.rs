use super::*;
use crate::text;

/// The chains in which each plugin enforces NetworkPolicies.
const ENFORCERS: [(&str, &[&str]); 3] = [
    ("Calico", &["cali-"]),
    ("kube-router", &["KUBE-POD-FW-", "KUBE-NWPLCY-", "KUBE-ROUTER-"]),
    ("Weave", &["WEAVE-NPC"]),
];

pub fn find(case: &Case) -> Option<Cause> {
    let (fall, verdict) = (case.netfilter_fall()?, case.verdict.as_ref()?);
    // Calico in nftables mode puts the table's name before its chains'.
    let chain = verdict.chain().trim_start_matches("filter-");
    // Weave's own drop follows its jump to WEAVE-NPC, in the base chain.
    let earlier = verdict
        .excerpt
        .iter()
        .flat_map(|excerpt| excerpt.rules.iter().filter(|(position, _)| *position < excerpt.position));
    let is_after_weave = !verdict.is_policy()
        && earlier.rev().take(2).any(|(_, rule)| rule.target() == Some("WEAVE-NPC"))
        && fall.before.and_then(|before| before.output.as_ref()).is_some_and(|device| device.name == "weave");
    let chain = if is_after_weave { "WEAVE-NPC" } else { chain };
    let (plugin, _) = ENFORCERS.iter().find(|(_, prefixes)| prefixes.iter().any(|prefix| chain.starts_with(prefix)))?;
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
    let cause =
        case.cause(CauseCode::NetworkPolicy, summary).at(fall).observed_if(verdict.certainty == Certainty::Observed);
    Some(cause.also(case.verdict_evidence()).because(seen_as).fix(fix))
}
