use model::facts::node::XfrmPolicy;

use super::*;
use crate::diagnose::words;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Routing, find)];

fn find(case: &Case) -> Option<Cause> {
    let dropped = case.non_netfilter_drop()?;
    let is_named = dropped.reason() == "XFRM_POLICY";
    if !is_named && dropped.seen.reason.is_some() {
        return None;
    }
    let tuple = dropped.seen.outermost();
    let covers =
        |it: &&XfrmPolicy| it.source.contains(&tuple.source.ip) && it.destination.contains(&tuple.destination.ip);
    let policies = case.lenient_with_old_recordings().facts.xfrm_policies(()).known()?.iter().filter(covers);
    let first = policies.clone().map(|policy| policy.priority).min();
    let policy =
        policies.min_by_key(|policy| (!policy.blocks, policy.priority)).filter(|policy| is_named || policy.blocks)?;
    let XfrmPolicy { source, destination, direction, index, .. } = policy;
    let what = if policy.blocks { "blocks it" } else { "lets it pass only with the encryption that the policy names" };
    let summary = format!(
        "The {} meets an IPsec policy that {what}: src {source} dst {destination} dir {direction}.",
        dropped.packet_name()
    );
    let fix = Fix::new(format!(
        "Exempt the cluster's networks in the VPN or CNI that made the policy, or remove it if it is left over. To see it: ip xfrm policy get index {index} dir {direction}"
    ));
    let cause = Cause::new(
        CauseCode::IpsecPolicy,
        Certainty::observed_if(is_named && policy.blocks && first == Some(policy.priority)),
        summary,
    )
    .at(dropped);
    Some(cause.also(words::drop_evidence(case, dropped)).fix(fix))
}
