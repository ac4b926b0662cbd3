use model::report::{Outcome, Scope};

use super::*;
use crate::diagnose::words;
use model::net::Protocol;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Server, find), Finder::describes(Stage::Server, was_full)];

fn find(case: &Case) -> Option<Cause> {
    let (scope, namespace) = case.server().filter(|_| case.transmission.reply.is_empty())?;
    let listener = case.listener(namespace, case.target());
    let is_named = case.packet_drop().is_some_and(|dropped| dropped.reason() == "TCP_LISTEN_OVERFLOW");
    if !is_named && !listener?.is_full() {
        return None;
    }
    let owner = listener.map_or("the server".into(), |listener| case.owner_name(listener.socket));
    let place = place(case, scope);
    let summary = format!(
        "The SYN reached {place}, but {owner} is not accepting connections: its queue is full, so TCP ignores new SYNs."
    );
    let queue = listener.map(|listener| match listener.backlog {
        Some(backlog) => format!("{} connections wait for accept(), and the backlog is {backlog}.", listener.queued),
        None => format!(
            "{} connections wait for accept(), and a queue there has overflowed. Only the tcp_diag module, which is not loaded, would show the backlog.",
            listener.queued
        ),
    });
    let is_seen = is_named || listener.is_some_and(|listener| listener.backlog.is_some());
    let fix = Fix::new(
        "Find why the process does not accept: it may be hung, overloaded or out of file descriptors. A larger backlog helps only with bursts.",
    );
    let cause = Cause::new(CauseCode::AcceptQueueFull, Certainty::observed_if(is_seen), summary).also(queue);
    Some(cause.also(case.packet_drop().and_then(|dropped| words::drop_evidence(case, dropped))).fix(fix))
}

/// A live server empties its queue long before the SYN counts as unanswered, and most kernels show no drop.
fn was_full(case: &Case) -> Option<Cause> {
    if case.protocol() != Protocol::Tcp
        || case.assessment.outcome != Outcome::Unanswered
        || !case.transmission.reply.is_empty()
    {
        return None;
    }
    let (scope, namespace) = case.server()?;
    let listener = case.listener(namespace, case.target()).filter(|listener| listener.has_overflows)?;
    // A SYN-ACK that waits for ARP is unseen too.
    let unresolved = case.facts.inside(namespace).unresolved_neighbours(case.family()).known()?;
    if unresolved.iter().any(|neighbour| scope != Scope::Node || neighbour.ip == case.client().ip) {
        return None;
    }
    let (place, owner) = (place(case, scope), case.owner_name(listener.socket));
    let summary = format!(
        "The SYN reached {place}, and TCP ignored it. Most likely the accept queue of {owner} was full at that moment."
    );
    let backlog = listener.backlog.map(|backlog| format!("Its backlog is {backlog}."));
    let advice = "If this comes in bursts, raise the server's backlog, and net.core.somaxconn where it runs. \
                  Otherwise find why the process is slow to accept.";
    let cause = Cause::new(CauseCode::AcceptQueueFull, Certainty::Inferred, summary)
        .because("The queue has room now, but it has overflowed before (ListenOverflows).")
        .because("No reply waits for ARP there.");
    Some(cause.also(backlog).fix(Fix::new(advice)))
}

fn place(case: &Case, scope: Scope) -> String {
    if scope == Scope::Node { format!("{} on this node", case.target()) } else { case.target_name() }
}
