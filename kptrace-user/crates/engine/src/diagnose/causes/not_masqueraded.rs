//! A SYN that leaves with a source whose reply will not come back through this node.

use model::{event::Place, facts::cluster::Node, report::Outcome};

use super::*;
use crate::diagnose::pods;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::BeyondNode, find)];

fn find(case: &Case) -> Option<Cause> {
    let transmission = case.transmission;
    let is_unchanged = transmission.snat.is_none() && !transmission.is_client_local && transmission.reply.is_empty();
    let last = transmission
        .request
        .last()
        .filter(|last| last.place == Place::Sent && is_unchanged && case.assessment.outcome == Outcome::Unanswered)?;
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
                "This node translated the SYN to {}, and left its source {client} as it was. So {far} most likely answers the client directly, from an address that the client never called.",
                case.target_name()
            ),
            "Set clusterCIDR in kube-proxy's configuration, so that it masquerades clients that are not pods, or set masqueradeAll.".into(),
        ),
        None if last.tunnel.is_none() && node_of(target).is_none() && node_of(client).is_some() && has_overlay(case) => (
            format!("The SYN for {target}, which belongs to no Node, left with the pod's own address {client}. Outside the overlay, most likely nothing has a route back to that."),
            format!("Have the CNI masquerade traffic to {target}. If that lies inside the cluster's pod range, the rule skips it: move one of the two, or take it out of the ranges that are not masqueraded."),
        ),
        _ => return None,
    };
    let cause = Cause::new(CauseCode::NotMasqueraded, Certainty::Inferred, summary);
    Some(cause.because("No rule changed the SYN's source, and nothing came back.").fix(Fix::new(advice)))
}

/// Without one, the network may well route pods' addresses.
fn has_overlay(case: &Case) -> bool {
    case.links().into_iter().flatten().any(|link| link.is_tunnel() && link.is_up && !link.addresses.is_empty())
}
