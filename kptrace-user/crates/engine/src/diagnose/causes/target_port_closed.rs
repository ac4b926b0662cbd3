//! `target-port-closed`, and `loopback-bind` when the port is open on loopback alone.

use model::{event::Packet, report::Scope, text};

use super::*;

pub fn find(case: &Case) -> Option<Cause> {
    if case.transmission.reply_packet() != Some(Packet::Reset) {
        return None;
    }
    let (target, name) = (case.target(), case.target_name());
    let declared = case
        .pod()
        .and_then(|pod| case.facts.pod(pod.name))
        .filter(|pod| !pod.ports.is_empty() && !pod.ports.contains(&target.port));
    let declared = declared.map(|pod| format!("The pod declares the container port {}.", text::list(&pod.ports)));
    let Some((scope, namespace)) = case.server() else {
        case.transmission.reply.first().filter(|_| !case.transmission.reply.is_made_on_node())?;
        let summary =
            format!("{name} answered with a reset, so most likely nothing listens on its port {}.", target.port);
        let advice = format!(
            "Check that the Service's targetPort is the port that the pod listens on, and not on loopback alone. To see what it listens on, run this on {}.",
            case.far_node()
        );
        let cause = Cause::new(CauseCode::TargetPortClosed, summary)
            .inferred()
            .because("The reset came from beyond this node, where a reject rule could also have made it.");
        return Some(cause.also(declared).fix(Fix::new(advice).command(case.watch_command(), None)));
    };
    let listeners = case.listeners(namespace);
    let is_turned_away = case.transmission.request.packet_drop().is_some_and(|dropped| dropped.reason() == "NO_SOCKET");
    if !is_turned_away && listeners.iter().any(|listener| listener.takes(target)) {
        return None;
    }
    let from =
        if scope == Scope::Node { "The reset came from this node's TCP." } else { "The reset came from the pod." };
    let on_loopback = listeners
        .iter()
        .find(|listener| listener.address.port == target.port && listener.address.ip.to_canonical().is_loopback());
    if let Some(listener) = on_loopback {
        let summary = format!(
            "The SYN reached {name}, but {} listens only on {}, which nothing outside can reach.",
            case.owner_name(listener.socket),
            listener.address
        );
        let fix = Fix::new(format!("Make the server listen on 0.0.0.0:{0} or [::]:{0}.", target.port));
        return Some(Cause::new(CauseCode::LoopbackBind, summary).because(from).fix(fix));
    }
    let others = listeners.iter().filter(|listener| scope != Scope::Node || listener.address.port == target.port);
    let others: Vec<_> = others
        .take(6)
        .map(|listener| format!("{} by {}", listener.address, case.owner_name(listener.socket)))
        .collect();
    let open = case.facts.listeners(namespace).filter(|_| scope != Scope::Node || !others.is_empty()).map(|_| {
        match others.is_empty() {
            true => "The pod listens on no TCP port at all.".into(),
            false => format!("What is listened on there: {}.", text::list(&others)),
        }
    });
    let summary = format!("The SYN reached {name}, but nothing there listens on port {}.", target.port);
    let advice = match &case.intent {
        Some(intent) if !others.is_empty() => {
            format!("Set the Service's targetPort to the port that the server listens on: {}", intent.kubectl("edit"))
        }
        _ => format!("Start the server on port {}, and read its log for why it is not listening.", target.port),
    };
    Some(Cause::new(CauseCode::TargetPortClosed, summary).because(from).also(open).also(declared).fix(Fix::new(advice)))
}
