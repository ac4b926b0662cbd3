//! A datagram's first fragment came, and the rest did not. The kernel gives up only after 30 s or more, so this is inferred.

use model::{
    event::Place,
    net::Hook,
    report::{Outcome, Scope},
};

use super::*;

/// Nothing after reassembly has had its turn.
pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Checksum, find)];

fn find(case: &Case) -> Option<Cause> {
    let path = case.transmission.last_path();
    let last = path.last().filter(|last| last.is_fragment() && last.tunnel.is_none())?;
    let has_timed_out = last.reason == Some("FRAG_REASM_TIMEOUT");
    let is_waiting = case.assessment.outcome == Outcome::Unanswered
        && match (last.scope, &last.place) {
            (Scope::Node, Place::Entered(Hook::Prerouting) | Place::Passed(Hook::Prerouting)) => true,
            // Without hooks, and in a pod, a datagram that was put together and given to a socket is not seen either.
            (Scope::Node, Place::Received) => {
                !case.may_have_worked() || case.intent.as_ref().is_some_and(|it| it.wants_translation())
            }
            (Scope::Pod, Place::Received) => {
                !case.may_have_worked() && path.on_node().all(|seen| seen.is_fragment() && seen.origin.is_none())
            }
            _ => false,
        };
    if !has_timed_out && !is_waiting {
        return None;
    }
    let place = if last.scope == Scope::Node { "this node".into() } else { case.target_name() };
    let summary = format!(
        "The first fragment of the {} reached {place}, and the {} was never put together. Most likely its later fragments were lost on the way.",
        last.packet, last.packet
    );
    let evidence = match has_timed_out {
        true => "The kernel gave up waiting for them, with reason FRAG_REASM_TIMEOUT.",
        false => "It was not seen whole, and not dropped: the kernel keeps a lone fragment for 30 s or more.",
    };
    let smaller = if case.is_dns() {
        "have DNS use an EDNS size of 1232 bytes, or TCP"
    } else {
        "send datagrams that fit the MTU"
    };
    let fix = Fix::new(format!(
        "Later fragments have no ports, so a firewall, a security group or a load balancer that goes by ports loses them. Let them pass, \
         or {smaller}. nstat counts such losses as ReasmFails."
    ));
    let cause = Cause::new(CauseCode::FragmentsLost, Certainty::observed_if(has_timed_out), summary).because(evidence);
    Some(if last.packet.is_reply() { cause.on_reply() } else { cause }.fix(fix))
}
