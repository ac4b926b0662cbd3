use std::time::Duration;

use model::{
    facts::rules::{Action, Treatment},
    text,
    time::Moment,
};

use rules::owner::kube_proxy::Refusal;

use super::*;
use crate::diagnose::{intent::Intent, words};

/// How long before a SYN an endpoint may have changed, and kube-proxy not yet have followed.
const RECENT: Duration = Duration::from_secs(3);

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Translation, find)];

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let dropped = case.netfilter_drop().filter(|dropped| dropped.direction() == Direction::Request);
    let intent = case.untranslated().filter(|_| !case.is_answered())?;
    let is_its_rule = case.verdict.as_ref().is_some_and(|verdict| verdict.refusal() == Some(Refusal::NoEndpoints));
    // With no endpoint nothing translates the SYN, whichever rule then happens to stop it.
    if !is_its_rule && case.entry()?.treatment != Treatment::NoEndpoints {
        return dropped.and_then(|dropped| for_a_moment(case, intent, dropped));
    }
    let is_rejected = !case.transmission.reply.is_empty()
        || case
            .verdict
            .as_ref()
            .and_then(|verdict| verdict.summary())
            .is_some_and(|rule| rule.action == Action::Reject);
    let name = &intent.service.name;
    let summary = match dropped {
        Some(_) => {
            format!(
                "{name} has no ready endpoint, so the {request} is {}.",
                if is_rejected { "rejected" } else { "dropped" }
            )
        }
        None => format!("{name} has no ready endpoint, so nothing translates the {request}."),
    };
    let (why, advice) = why(case, intent);
    let cause =
        Cause::new(CauseCode::NoEndpoints, Certainty::observed_if(is_its_rule && case.is_verdict_observed()), summary);
    let cause = dropped.into_iter().fold(cause, Cause::at);
    let rules = words::verdict_evidence(case)
        .unwrap_or_else(|| "kube-proxy's rules say that the Service has no endpoints.".into());
    Some(cause.because(rules).also(why).fix(Fix::new(advice)))
}

/// kube-proxy's reject may be gone before the rules are read.
fn for_a_moment(case: &Case, intent: &Intent, dropped: PacketDrop) -> Option<Cause> {
    let request = case.names().request;
    let is_recent = |until: &Moment| case.attempt.started().since(*until) < RECENT;
    let has_lost_endpoint = intent.port?.former_endpoints.iter().any(|(until, _)| is_recent(until));
    if case.verdict.is_some() || case.transmission.reply.is_empty() || !has_lost_endpoint {
        return None;
    }
    let summary = format!(
        "{} seems to have had no ready endpoint for a moment, so the {request} was rejected.",
        intent.service.name
    );
    let cause = Cause::new(CauseCode::NoEndpoints, Certainty::Inferred, summary).at(dropped).because(
        format!("No rule translated the {request}, and the one that rejected it is not known. The Service's endpoints changed at about \
         that time, and kube-proxy's rules have one now."),
    );
    Some(cause.fix(Fix::new(
        "Keep a pod ready while others are replaced, with more replicas or a rollout's maxUnavailable of 0.",
    )))
}

pub fn why(case: &Case, intent: &Intent) -> (Vec<String>, String) {
    let look = format!("Check the Service's selector and its pods' readiness: {}", intent.kubectl("describe"));
    let Some(port) = intent.port else { return (Vec::new(), look) };
    if port.usable_endpoints().next().is_some() {
        let ready = format!(
            "Yet Kubernetes lists {} as ready.",
            text::list(port.usable_endpoints().map(|endpoint| endpoint.address))
        );
        return (
            [ready].into_iter().chain(words::kube_proxy_evidence(case)).collect(),
            match words::distribution(case) {
                None => "If this goes on, kube-proxy is not syncing: restart it on this node.".into(),
                Some(_) => format!("If this goes on, kube-proxy is not syncing. {}.", words::restart(case)),
            },
        );
    }
    if port.selector.is_empty() {
        return (
            vec!["The Service has no selector, so nothing writes its EndpointSlices for it.".into()],
            "Give the Service a selector, or write an EndpointSlice for it.".into(),
        );
    }
    let selector = text::selector(&port.selector);
    let namespace = text::word(&port.name.namespace);
    let Some(pods) = case.facts.selected_pods(port.name.clone()).known() else {
        let unready = port.endpoints.iter().flatten().count();
        return (
            Vec::from_iter(
                (unready > 0).then(|| format!("It has {} that are not ready.", text::count(unready, "endpoint"))),
            ),
            look,
        );
    };
    match pods.iter().find(|pod| !pod.is_ready) {
        _ if pods.is_empty() => (
            vec![format!("Its selector {selector} matches no pod in the namespace {}.", port.name.namespace)],
            format!(
                "Make the selector and the pods' labels agree, or start the pods: kubectl -n {namespace} get pods --show-labels"
            ),
        ),
        Some(first) if pods.iter().all(|pod| !pod.is_ready) => {
            let states = text::list(pods.iter().map(|pod| format!("{} ({})", pod.name.name, pod.state)));
            (
                vec![format!(
                    "Its selector {selector} matches {}, not ready: {states}.",
                    text::count(pods.len(), "pod")
                )],
                format!(
                    "Find why the pods are not ready: kubectl -n {namespace} describe pod {}",
                    text::word(&first.name.name)
                ),
            )
        }
        _ => (
            vec![format!(
                "Its selector {selector} matches a ready pod, but no {} EndpointSlice lists it for this port.",
                case.family()
            )],
            "Check that a named targetPort is one of the pod's container ports, and that kube-controller-manager runs."
                .into(),
        ),
    }
}
