//! `no-endpoints` and `no-local-endpoints` in IPVS mode, where a virtual service decides and no rule does.

use model::{facts::cluster::Role, report::Outcome};

use super::*;
use crate::diagnose::{Evidence, ipvs};

pub const FINDERS: &[Finder] =
    &[Finder::stops(Stage::Translation, refused), Finder::stops(Stage::Translation, sent_to_another_node)];

/// With no pod on the node, kube-proxy gives a policy-Local virtual service the other nodes' pods,
/// for the sake of clients in the cluster. It does not masquerade, so an outsider's reply goes astray.
fn sent_to_another_node(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let is_predicted_astray = matches!(case.evidence, Evidence::Rules(rules) if rules.is_sent_astray);
    if is_predicted_astray && case.intent.is_none() {
        let port = case.destination().port;
        let summary = format!(
            "Port {port} has traffic policy Local and no pod on this node, so no reply comes to the {request}."
        );
        let cause = Cause::new(CauseCode::NoLocalEndpoints, Certainty::Inferred, summary);
        return Some(
            cause.because(without_snat(case)).fix(Fix::new("This is as designed. Connect to a node that has a pod.")),
        );
    }
    let is_unanswered = case.assessment.outcome == Outcome::Unanswered && case.transmission.reply.is_empty();
    if !(is_unanswered || is_predicted_astray) || case.transmission.snat.is_some() || case.transmission.is_client_local
    {
        return None;
    }
    let intent = case.intent.as_ref().filter(|intent| !matches!(intent.role, Role::ClusterIp | Role::Endpoint))?;
    let port = intent.port.filter(|port| port.is_external_policy_local)?;
    ipvs::balancer(case)?;
    let here = case.node_name();
    // The reply to one of this node's pods does come back through it. Their links have the node's side
    // in a bridge, or without a subnet.
    let arrival = case.link(case.transmission.request.inputs().next()?.index)?;
    let has_subnet = arrival.addresses.iter().any(|it| it.prefix_len() < it.max_prefix_len() && it.addr().is_ipv4());
    let is_from_pod = arrival.peer_namespace.is_some() && !has_subnet;
    if is_from_pod || !port.usable_endpoints().all(|endpoint| endpoint.node.as_ref().is_some_and(|node| node != here)) {
        return None;
    }
    let (summary, places, fix) = no_local_endpoints::tell(case, intent, "no reply comes to");
    Some(
        Cause::new(CauseCode::NoLocalEndpoints, Certainty::Inferred, summary)
            .because(without_snat(case))
            .also(places)
            .fix(fix),
    )
}

fn without_snat(case: &Case) -> String {
    let (service, target) = (case.destination(), case.target_name());
    format!("IPVS's virtual service {service} sent it to {target} without SNAT, so the reply does not pass this node.")
}

fn refused(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let dropped = case.netfilter_drop()?;
    let service = ipvs::refuser(case, dropped)?;
    let is_alone = case.start.setup.rule_trace || case.suspects.all.is_empty() && !case.suspects.is_blind;
    let cause = |code, summary| {
        let cause =
            Cause::new(code, Certainty::observed_if(ipvs::is_port_unreachable(case) && is_alone), summary).at(dropped);
        cause.also(service.lack())
    };
    let Some(intent) = &case.intent else {
        let summary = format!("IPVS has no server for {}, so it rejects the {request}.", service.address);
        let advice = "Find the Service with this port, and check its endpoints and its traffic policy.";
        return Some(cause(CauseCode::NoEndpoints, summary).fix(Fix::new(advice)));
    };
    let is_local = intent.port.is_some_and(|port| {
        let has_policy =
            if port.role == Role::ClusterIp { port.is_internal_policy_local } else { port.is_external_policy_local };
        has_policy && port.usable_endpoints().next().is_some()
    });
    if is_local && service.servers.is_empty() {
        let (summary, places, fix) = no_local_endpoints::tell(case, intent, "IPVS rejects");
        return Some(cause(CauseCode::NoLocalEndpoints, summary).also(places).fix(fix));
    }
    let (why, advice) = no_endpoints::why(case, intent);
    let mut fix = Fix::new(advice);
    if let Some(ready) =
        service.servers.iter().find(|it| it.is_translated && intent.has_endpoint(it.address) == Some(true))
    {
        let weigh = |weight| format!("ipvsadm -e -t {} -r {} -m -w {weight}", service.address, ready.address);
        fix = fix.command(weigh(1), weigh(0)).lasting("Lasts until whatever set the weight to 0 does so again.");
    }
    let summary = format!(
        "IPVS has no server for {} that takes new connections, so it rejects the {request}.",
        intent.service.name
    );
    Some(cause(CauseCode::NoEndpoints, summary).also(why).fix(fix))
}
