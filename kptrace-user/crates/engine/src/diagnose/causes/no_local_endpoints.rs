use std::collections::BTreeSet;

use model::{
    facts::{cluster::Role, rules::Treatment},
    text,
};

use rules::owner::kube_proxy::{NatChain, Refusal};

use super::*;
use crate::diagnose::{intent::Intent, words};

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Translation, find)];

fn find(case: &Case) -> Option<Cause> {
    let dropped = case.netfilter_drop().filter(|dropped| dropped.direction() == Direction::Request);
    let intent = case.untranslated().filter(|_| !case.is_answered())?;
    let refusal = case.verdict.as_ref().and_then(|verdict| verdict.refusal());
    let is_its_rule = matches!(refusal, Some(Refusal::NoLocalEndpoints { .. }));
    let was_marked = !case.transmission.hits.is_empty() && case.has_met(NatChain::MarkForDrop);
    if !is_its_rule && case.entry()?.treatment != Treatment::NoLocalEndpoints {
        return None;
    }
    let (summary, places, fix) =
        tell(case, intent, if dropped.is_some() { "kube-proxy drops" } else { "no endpoint gets" });
    let cause = Cause::new(
        CauseCode::NoLocalEndpoints,
        Certainty::observed_if(is_its_rule && case.is_verdict_observed() || was_marked),
        summary,
    );
    let cause = dropped.into_iter().fold(cause, Cause::at);
    let rules = words::verdict_evidence(case)
        .unwrap_or_else(|| "kube-proxy's rules say that the Service has no local endpoints.".into());
    Some(cause.because(rules).also(places).fix(fix))
}

/// The summary, where the endpoints are, and the fix. `verb` says who stops the SYN, and how.
pub fn tell(case: &Case, intent: &Intent, verb: &str) -> (String, Option<String>, Fix) {
    let request = case.names().request;
    let is_internal = is_internal(case, intent);
    let policy = match is_internal {
        Some(true) => "internalTrafficPolicy",
        Some(false) => "externalTrafficPolicy",
        None => "a traffic policy of",
    };
    let name = &intent.service.name;
    let nodes: BTreeSet<_> = intent
        .port
        .iter()
        .flat_map(|port| port.usable_endpoints())
        .filter_map(|endpoint| endpoint.node.as_ref())
        .collect();
    let here = case.node_name();
    let (summary, fix) = if nodes.contains(here) {
        (
            format!(
                "{name} has {policy} Local, and kube-proxy finds no endpoint on this node although one is here: it has the wrong node name, or is not syncing."
            ),
            Fix::new(format!(
                "Start kube-proxy with --hostname-override={}, the name of this node's Node.",
                text::word(here)
            )),
        )
    } else if intent.port.is_none_or(|port| port.endpoints.is_none()) {
        let remedy = if is_internal == Some(false) { "connect to a node that has one" } else { "run one here" };
        let advice = format!(
            "If no pod is on this node, this is as designed: {remedy}. Otherwise kube-proxy has the wrong node name. To see the pods: {}",
            intent.kubectl("describe")
        );
        (
            format!(
                "{name} has {policy} Local, and kube-proxy finds no ready pod on this node, so {verb} the {request}."
            ),
            Fix::new(advice),
        )
    } else {
        let set = |value| format!(r#"{} -p '{{"spec":{{"{policy}":"{value}"}}}}'"#, intent.kubectl("patch"));
        let advice = match is_internal {
            Some(true) => {
                "This is as designed: a client reaches only the pods on its own node. Run one on this node, as a DaemonSet does, or let clients reach every node's pods."
            }
            _ => {
                "This is as designed. Connect to a node that has a pod, or let every node forward, which hides the client's address from the pod."
            }
        };
        (
            format!("{name} has {policy} Local and no ready pod on this node, so {verb} the {request}."),
            Fix::new(advice)
                .command(set("Cluster"), set("Local"))
                .lasting("Changes the Service for the whole cluster, until its manifest is applied again."),
        )
    };
    (summary, (!nodes.is_empty()).then(|| format!("Its ready endpoints are on {}.", text::list(&nodes))), fix)
}

/// Whether the address is the ClusterIP. In nftables mode, the rules alone do not tell it from an external one.
fn is_internal(case: &Case, intent: &Intent) -> Option<bool> {
    if intent.port.is_some() || intent.role == Role::NodePort {
        return Some(intent.role == Role::ClusterIp);
    }
    if let Refusal::NoLocalEndpoints { is_internal } = case.verdict.as_ref()?.refusal()? { is_internal } else { None }
}
