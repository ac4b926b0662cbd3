use crate::diagnose::words;
use model::report::Scope;

use super::*;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Server, find)];

fn find(case: &Case) -> Option<Cause> {
    let (scope, namespace) = case.server().filter(|_| case.transmission.reply.is_empty())?;
    let listener = case.listener(namespace, case.target());
    let is_named = case.packet_drop().is_some_and(|dropped| dropped.reason() == "TCP_LISTEN_OVERFLOW");
    if !is_named && !listener?.is_full() {
        return None;
    }
    let owner = listener.map_or("the server".into(), |listener| case.owner_name(listener.socket));
    let place = if scope == Scope::Node { format!("{} on this node", case.target()) } else { case.target_name() };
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
