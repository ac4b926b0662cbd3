//! A SYN that leaves with a source whose reply will not come back through this node.

use model::{
    event::Place,
    facts::cluster::{Node, Role},
    net::Mark,
    report::Scope,
};

use super::*;
use crate::diagnose::{intent::Intent, pods};

pub const FINDERS: &[Finder] =
    &[Finder::stops(Stage::BeyondNode, find), Finder::stops(Stage::BeyondNode, with_foreign_source)];

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let transmission = case.transmission;
    let is_unchanged = transmission.snat.is_none() && !transmission.is_client_local && transmission.reply.is_empty();
    let last =
        transmission.request.last().filter(|last| last.place == Place::Sent && is_unchanged && case.is_unanswered())?;
    let (client, target) = (case.client().ip, case.target().ip);
    // Only these two kinds need the pods and the Nodes, which are dear to read.
    if transmission.dnat.is_none() && (last.tunnel.is_some() || case.intent.is_some()) {
        return None;
    }
    let is_from_own_pod = pods::with_address(case, client)?.next().is_some();
    let far = case.pod().and_then(|pod| pod.node);
    // A pod's SYN for a Service's pod needs no masquerading, nor does any for a pod of this node.
    if is_from_own_pod == far.is_some() || far.as_ref() == Some(case.node_name()) {
        return None;
    }
    let nodes = case.lenient_with_old_recordings().facts.unconfirmed().nodes(()).known()?;
    let node_of = |ip| {
        nodes
            .iter()
            .find(|node: &&Node| node.addresses.contains(&ip) || node.pod_networks.iter().any(|it| it.contains(&ip)))
    };
    let (summary, advice) = match far {
        Some(far) if transmission.dnat.is_some() && node_of(client).is_none() => (
            format!(
                "This node translated the {request} to {}, and left its source {client} as it was. So {far} most likely answers the client directly, from an address that the client never called.",
                case.target_name()
            ),
            how_to_masquerade(case),
        ),
        None if last.tunnel.is_none()
            && node_of(target).is_none()
            && node_of(client).is_some()
            && has_overlay(case) =>
        {
            (
                format!(
                    "The {request} for {target}, which belongs to no Node, left with the pod's own address {client}. Outside the overlay, most likely nothing has a route back to that."
                ),
                format!(
                    "Have the CNI masquerade traffic to {target}. If that lies inside the cluster's pod range, the rule skips it: move one of the two, or take it out of the ranges that are not masqueraded."
                ),
            )
        }
        _ => return None,
    };
    let cause = Cause::new(CauseCode::NotMasqueraded, Certainty::Inferred, summary);
    Some(cause.because(format!("No rule changed the {request}'s source, and nothing came back.")).fix(Fix::new(advice)))
}

/// kube-proxy masquerades a ClusterIP's clients only as it is told to, and those of any other address always.
fn how_to_masquerade(case: &Case) -> String {
    let request = case.names().request;
    let is_by_setting =
        |intent: &Intent| intent.role == Role::ClusterIp || intent.port.is_none_or(|it| it.is_external_policy_local);
    if case.intent.as_ref().is_none_or(is_by_setting) {
        return "Set clusterCIDR in kube-proxy's configuration, so that it masquerades clients that are not pods, or set masqueradeAll.".into();
    }
    let marks = || case.transmission.request.bare().map(|event| event.mark).filter(|mark| *mark != Mark(0));
    let has_left_marked = case.transmission.request.bare().next_back().is_some_and(|last| last.mark != Mark(0));
    let suspect = match (marks().next(), has_left_marked) {
        (Some(mark), true) => format!(
            "The {request} still had the mark {mark} when it left, so look in nat POSTROUTING for a rule ahead of kube-proxy's, or for a missing jump."
        ),
        (Some(mark), false) => {
            format!("The {request} lost its mark {mark} on the way, so look for a rule that overwrites marks.")
        }
        (None, _) => {
            format!(
                "No mark was seen on the {request}, so look for a rule that overwrites marks, and restart kube-proxy."
            )
        }
    };
    format!("kube-proxy marks such a {request}, and masquerades it by that mark. {suspect}")
}

fn with_foreign_source(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let (transmission, source) = (case.transmission, case.transmission.snat?.ip);
    let has_left =
        transmission.request.last().is_some_and(|last| last.place == Place::Sent && last.scope == Scope::Node);
    if !has_left || !case.is_unanswered() || !transmission.reply.is_empty() || case.is_local(source)? {
        return None;
    }
    // Toward the outside, the network may route an address for egress to this node.
    let far = case.pod()?.node.filter(|node| node != case.node_name())?;
    let nodes = case.lenient_with_old_recordings().facts.unconfirmed().nodes(()).known()?;
    let own = nodes.iter().find(|node| node.name == *case.node_name())?;
    if own.addresses.contains(&source) || own.pod_networks.iter().any(|network| network.contains(&source)) {
        return None;
    }
    let summary = format!(
        "The {request} for {} left with the source {source}, which this node does not have. So {far} most likely sends the reply elsewhere.",
        case.target_name()
    );
    let fix =
        Fix::new(format!("Find the SNAT rule that sets {source}, and keep the cluster's own networks out of it."));
    let cause = Cause::new(CauseCode::NotMasqueraded, Certainty::Inferred, summary);
    Some(
        cause
            .because(format!("A rule changed the {request}'s source to that address, and nothing came back."))
            .fix(fix),
    )
}

/// Without one, the network may well route pods' addresses.
fn has_overlay(case: &Case) -> bool {
    case.links().into_iter().flatten().any(|link| link.is_tunnel() && link.is_up && !link.addresses.is_empty())
}
