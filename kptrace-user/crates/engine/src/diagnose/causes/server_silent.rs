//! A UDP server that has got the datagram, and sends no reply where one is expected.

use model::net::Protocol;

use super::*;
use crate::diagnose::words;

/// A fault in the reply's route also leaves no packet to see, and comes first.
pub const FINDERS: &[Finder] = &[Finder::stops(Stage::End, find)];

fn find(case: &Case) -> Option<Cause> {
    if case.protocol() != Protocol::Udp || !case.is_unanswered() || !case.transmission.reply.is_empty() {
        return None;
    }
    let (_, namespace) = case.server()?;
    let listener = case.listener(namespace, case.target())?;
    let (owner, seconds) = (case.owner_name(listener.socket), case.attempt.patience().as_secs());
    let (evidence, advice) = match listener.queued {
        0 if case.is_dns() => (
            "Nothing waits in its socket, so it has read the query.".into(),
            "Read the server's log. A DNS server that waits for an upstream server is silent too, so watch its own queries with --from-pod.",
        ),
        0 => (
            "Nothing waits in its socket, so it has read the datagram.".into(),
            "Read the server's log for why it does not answer.",
        ),
        bytes => (
            format!("{bytes} bytes wait in its socket, so it is not reading."),
            "Find why the server does not read: it may be stuck, or throttled by its CPU limit.",
        ),
    };
    let summary =
        format!("The datagram reached {owner} at {}, which sent no reply within {seconds} s.", case.target_name());
    let cause = Cause::new(CauseCode::ServerSilent, Certainty::Inferred, summary).because(evidence);
    Some(cause.also(words::why_reply_is_expected(case)).fix(Fix::new(advice)))
}
