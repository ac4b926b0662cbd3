//! A UDP server with several addresses answers from another than the one that was asked.

use model::event::Packet;

use super::*;

/// Conntrack takes such a reply for a new flow, so whatever then stops it follows from this.
pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Conntrack, find)];

fn find(case: &Case) -> Option<Cause> {
    let transmission = case.transmission;
    let source = transmission.reply.first().filter(|first| first.packet == Packet::Reply)?.tuple.source;
    let is_translated = transmission.dnat.or(transmission.snat).is_some();
    // A client that is not connected may take a reply from anyone, but a resolver does not, and NAT cannot.
    if [case.destination(), case.target()].contains(&source) || !(is_translated || case.is_dns()) {
        return None;
    }
    let effect = match is_translated {
        true => "Conntrack does not know that reply, so it is not translated back, and the client never takes it.",
        false => "The resolver ignores an answer from an address that it did not ask.",
    };
    let summary = format!("The datagram went to {}, and the reply comes from {source}. {effect}", case.target_name());
    let fix = Fix::new(format!(
        "Have the server answer from the address that was asked: bind a socket to {}, or use IP_PKTINFO. A socket that is bound \
         to every address answers from the one that the route prefers.",
        case.target().ip
    ));
    let evidence = format!("The reply was first seen with the source {source}, before any NAT on this node.");
    Some(Cause::new(CauseCode::ReplyWrongSource, Certainty::Observed, summary).on_reply().because(evidence).fix(fix))
}
