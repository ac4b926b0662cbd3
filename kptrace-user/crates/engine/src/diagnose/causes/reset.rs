//! Why an endpoint resets a SYN, although its server is as the Service says.

use model::{facts::node::Listener, report::Scope};

use super::*;
use crate::diagnose::pods;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Server, find)];

pub fn is_from_target(case: &Case) -> bool {
    let is_predicted_here = case.is_predicted() && case.known_dnat().is_some() && case.server().is_some();
    // An untranslated SYN never came to the Service's target.
    (case.is_port_closed() || is_predicted_here) && case.untranslated().is_none()
}

fn find(case: &Case) -> Option<Cause> {
    is_from_target(case).then(|| redirected(case).or_else(|| terminating(case)).or_else(|| bound_elsewhere(case)))?
}

pub fn redirected(case: &Case) -> Option<Cause> {
    let Names { protocol, request, .. } = case.names();
    let pod = case.in_pod()?;
    let (to, rule) = (pod.transmission.dnat?, pod.translation.as_ref());
    let listeners = pod.facts.listeners(()).known().filter(|all| !all.iter().any(|listener| listener.takes(to)));
    let lead = match pod.transmission.is_client_local {
        true => format!("The {request} never left the client, {}.", pods::client_name(case)),
        false => format!("The {request} reached {}.", case.target_name()),
    };
    let summary = format!(
        "{lead} Inside the pod, {} redirects it to port {}, where no socket took it.",
        rule.map_or("a rule".into(), |rule| rule.name()),
        to.port
    );
    // Without a reason, the drop may be that of a copy, or of a SYN that a socket has answered.
    let is_turned_away = pod.packet_drop().is_some_and(|dropped| dropped.reason() == "NO_SOCKET");
    if pod.transmission.is_client_local && !is_turned_away && listeners.is_none() {
        return None;
    }
    let server =
        listeners.into_iter().flatten().find(|it| it.takes(case.target()) && !pod.transmission.is_client_local);
    let server = server
        .map(|it| format!("{} listens on {}, so the targetPort is right.", case.owner_name(it.socket), it.address));
    let proxy = rule.and_then(|rule| rule.owner).map_or("the proxy".into(), |mesh| format!("{}'s proxy", mesh.name));
    let fix = Fix::new(format!(
        "Find why {proxy} in this pod does not listen on port {}: look at its sidecar's state and log.",
        to.port
    ));
    let cause = Cause::new(CauseCode::RedirectedInPod, Certainty::observed_if(listeners.is_some()), summary);
    Some(
        cause
            .because(format!("The pod's {protocol} got the {request} as one for {to}, and refused it."))
            .also(server)
            .fix(fix),
    )
}

fn terminating(case: &Case) -> Option<Cause> {
    let Names { request, refusal, .. } = case.names();
    let target = case.target();
    case.intent.as_ref()?.endpoint(target).filter(|endpoint| endpoint.is_terminating && !case.is_predicted())?;
    let listeners = case.server().and_then(|(_, namespace)| case.for_detail().listeners(namespace));
    if listeners.into_iter().flatten().any(|listener| listener.address.port == target.port) {
        return None;
    }
    let summary =
        format!("{} is shutting down, and its server stopped while the Service still sent to it.", case.target_name());
    let fix = Fix::new(
        "Stop the server later, as with a preStop delay of some seconds, and keep another pod ready during a rollout.",
    );
    let cause = Cause::new(CauseCode::EndpointTerminating, Certainty::observed_if(listeners.is_some()), summary)
        .because(format!(
            "Its EndpointSlice lists it as terminating, and the {request} was answered with a {refusal}."
        ));
    Some(cause.also(listeners.map(|_| format!("No socket there has port {} any more.", target.port))).fix(fix))
}

fn bound_elsewhere(case: &Case) -> Option<Cause> {
    let Names { protocol, request, refusal, .. } = case.names();
    let ((scope, namespace), target) = (case.server()?, case.target());
    let on_port: Vec<&Listener> =
        case.listeners(namespace)?.iter().filter(|it| it.address.port == target.port).collect();
    if on_port.iter().any(|listener| listener.takes(target)) {
        return None;
    }
    let ip = |listener: &Listener| listener.address.ip.to_canonical();
    let (listener, code, why, advice) = match on_port.iter().find(|listener| ip(listener).is_unspecified()) {
        Some(listener) => {
            let (own, wanted) = if target.ip.is_ipv4() { ("IPv6", "0.0.0.0") } else { ("IPv4", "[::]") };
            let advice = format!(
                "Make the server listen on {wanted}:{} too, or give the Service only the family {own}.",
                target.port
            );
            (
                listener,
                CauseCode::WrongFamilyBind,
                format!("for {own} alone, and this {request} came by {}", case.family()),
                advice,
            )
        }
        None => {
            let listener = on_port.iter().find(|listener| ip(listener).is_loopback())?;
            let advice = format!("Make the server listen on 0.0.0.0:{0} or [::]:{0}.", target.port);
            (listener, CauseCode::LoopbackBind, "which nothing outside can reach".into(), advice)
        }
    };
    let (name, owner) = (case.target_name(), case.owner_name(listener.socket));
    let summary = format!("The {request} reached {name}, but {owner} listens only on {}, {why}.", listener.address);
    let from = format!(
        "The {refusal} came from {}.",
        if scope == Scope::Node { format!("this node's {protocol}") } else { "the pod".into() }
    );
    Some(
        Cause::new(code, Certainty::Observed, summary)
            .also((!case.is_predicted()).then_some(from))
            .fix(Fix::new(advice)),
    )
}
