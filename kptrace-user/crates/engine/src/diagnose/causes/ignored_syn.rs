//! `syn-queue-full` and `port-reuse`: a server that listens and has room, and whose TCP ignores the SYN.

use model::report::Outcome;

use super::*;
use crate::diagnose::words;
use model::net::Protocol;

pub const FINDERS: &[Finder] =
    &[Finder::stops(Stage::Server, syn_queue_full), Finder::stops(Stage::Server, port_reuse)];

const SYN_COOKIES: &str = "net/ipv4/tcp_syncookies";

/// TCP gives these only for a segment that belongs to a connection which it already has.
const OF_OLD_CONNECTION: [&str; 6] = [
    "TCP_INVALID_SYN",
    "TCP_RFC7323_PAWS",
    "TCP_RFC7323_TW_PAWS",
    "TCP_OLD_SEQUENCE",
    "TCP_INVALID_SEQUENCE",
    "TCP_INVALID_END_SEQUENCE",
];

fn syn_queue_full(case: &Case) -> Option<Cause> {
    let (_, namespace) = case.server().filter(|_| {
        case.transmission.reply.is_empty()
            && case.assessment.outcome == Outcome::Unanswered
            && case.protocol() == Protocol::Tcp
    })?;
    let listener = case.listener(namespace, case.target()).filter(|listener| !listener.is_full())?;
    let facts = case.lenient_with_old_recordings().facts.inside(namespace);
    (*facts.sysctl(SYN_COOKIES.into()).known()? == Some(0)).then_some(())?;
    let drops = facts.tcp_counter("TCPReqQFullDrop".into()).known().filter(|drops| **drops > 0)?;
    let summary = format!(
        "The SYN reached {}, and TCP ignored it. Most likely {} has too many half-open connections, and SYN cookies are off.",
        case.target_name(),
        case.owner_name(listener.socket)
    );
    let fix =
        Fix::new("Turn SYN cookies on where the server runs, and find who opens connections and never finishes them.")
            .sysctl(SYN_COOKIES, 1, 0);
    let fix = if namespace == case.start.namespace { fix } else { in_pod::inside(case, fix) };
    let cause = Cause::new(CauseCode::SynQueueFull, Certainty::Inferred, summary);
    Some(cause.because(format!("tcp_syncookies is 0 there, and TCPReqQFullDrop is {drops}.")).fix(fix))
}

fn port_reuse(case: &Case) -> Option<Cause> {
    let dropped = case
        .packet_drop()
        .filter(|it| it.direction() == Direction::Request && OF_OLD_CONNECTION.contains(&it.reason()))?;
    let summary = format!(
        "{} still has a connection with {}, so it ignores a new SYN from that address and port.",
        case.target_name(),
        dropped.seen.tuple.source
    );
    let fix = Fix::new(
        "A NAT or a client has used a source port again before the server saw the old connection end. Let that end's resets and FINs through, \
         keep idle connections alive for less than the NAT's timeout, or have the NAT choose ports at random.",
    );
    Some(
        Cause::new(CauseCode::PortReuse, Certainty::Observed, summary)
            .at(dropped)
            .also(words::drop_evidence(case, dropped))
            .fix(fix),
    )
}
