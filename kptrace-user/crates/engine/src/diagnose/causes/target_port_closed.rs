//! `target-port-closed`: a reset from the endpoint, where no finder in `reset.rs` knows a better reason.

use model::{report::Scope, text};

use super::*;
use model::net::Protocol;

pub const FINDERS: &[Finder] = &[Finder::describes(Stage::Server, find)];

fn find(case: &Case) -> Option<Cause> {
    let Names { protocol, request, refusal, .. } = case.names();
    if !reset::is_from_target(case) {
        return None;
    }
    let (target, name) = (case.target(), case.target_name());
    let declared = case
        .pod()
        .and_then(|pod| case.facts.pod(pod.name).known())
        .filter(|pod| case.protocol() == Protocol::Tcp && !pod.ports.is_empty() && !pod.ports.contains(&target.port));
    let declared = declared.map(|pod| format!("The pod declares the container port {}.", text::list(&pod.ports)));
    let Some((scope, namespace)) = case.server() else {
        // With a fact missing, the reset may be of a pod of this node whose sockets would tell more.
        case.transmission
            .reply
            .first()
            .filter(|_| !case.transmission.reply.is_made_on_node() && case.facts.unknown().is_empty())?;
        let summary =
            format!("{name} answered with a {refusal}, so most likely nothing listens on its port {}.", target.port);
        let advice = format!(
            "Check that the Service's targetPort is the port that the pod listens on, and not on loopback alone. To see what it listens on, run this on {}.",
            case.far_node()
        );
        let cause = Cause::new(CauseCode::TargetPortClosed, Certainty::Inferred, summary)
            .because(format!("The {refusal} came from beyond this node, where a reject rule could also have made it."));
        return Some(cause.also(declared).fix(Fix::new(advice).command(case.watch_command(), None)));
    };
    if scope == Scope::Pod && case.facts.wiring(namespace).known().is_some_and(Option::is_none) {
        let summary =
            format!("The {request} reached {name}, which answered with a {refusal} and has been deleted since.");
        let advice = "If the pod was shutting down, keep its server up until the Service has stopped sending to it, as with a preStop delay.";
        let cause = Cause::new(CauseCode::TargetPortClosed, Certainty::Inferred, summary).because(format!(
            "The {refusal} came from the pod. Its network namespace has gone, so its sockets cannot be read."
        ));
        return Some(cause.also(declared).fix(Fix::new(advice)));
    }
    let listeners = case.listeners(namespace)?;
    let is_turned_away = case.transmission.request.packet_drop().is_some_and(|dropped| dropped.reason() == "NO_SOCKET");
    if !is_turned_away && listeners.iter().any(|listener| listener.takes(target)) {
        return None;
    }
    let from = match scope {
        _ if case.is_predicted() => None,
        Scope::Node => Some(format!("The {refusal} came from this node's {protocol}.")),
        _ => Some(format!("The {refusal} came from the pod.")),
    };
    if let Some(listener) = listeners.iter().find(|listener| listener.takes(target)) {
        let summary = format!(
            "The {request} reached {name}, and no socket took it, though {} listens there now.",
            case.owner_name(listener.socket)
        );
        let fix = Fix::new(
            "If the server had only just started, have its readiness probe wait for the port. Otherwise look for a socket that is bound to one device.",
        );
        return Some(Cause::new(CauseCode::TargetPortClosed, Certainty::Inferred, summary).also(from).fix(fix));
    }
    let others = listeners.iter().filter(|listener| scope != Scope::Node || listener.address.port == target.port);
    let others: Vec<_> = others
        .take(6)
        .map(|listener| format!("{} by {}", listener.address, case.owner_name(listener.socket)))
        .collect();
    let open = (scope != Scope::Node || !others.is_empty()).then(|| match others.is_empty() {
        true => format!("The pod listens on no {protocol} port at all."),
        false => format!("What is listened on there: {}.", text::list(&others)),
    });
    let summary = format!("The {request} reached {name}, but nothing there listens on port {}.", target.port);
    let advice = match &case.intent {
        _ if listeners.iter().any(|listener| listener.address.port == target.port) => {
            format!("Make the server listen on every address, or on {}.", target.ip)
        }
        Some(intent) if !others.is_empty() => {
            format!("Set the Service's targetPort to the port that the server listens on: {}", intent.kubectl("edit"))
        }
        _ => format!("Start the server on port {}, and read its log for why it is not listening.", target.port),
    };
    Some(
        Cause::new(CauseCode::TargetPortClosed, Certainty::Observed, summary)
            .also(from)
            .also(open)
            .also(declared)
            .fix(Fix::new(advice)),
    )
}
