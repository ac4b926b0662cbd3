//! An ICMP error from another machine, which says what kind of fault lies there but not which.

use model::event::{IcmpMeaning, Packet};

use super::*;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::BeyondNode, find)];

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let Some(Packet::IcmpError(error)) =
        case.transmission.reply_packet().filter(|_| !case.transmission.reply.is_made_on_node())
    else {
        return None;
    };
    let target = case.target_name();
    let (code, meaning) = match error.meaning() {
        IcmpMeaning::Prohibited | IcmpMeaning::PortUnreachable => {
            (CauseCode::FirewallReject, "a firewall there rejects it")
        }
        IcmpMeaning::HostUnreachable => {
            (CauseCode::NeighbourUnreachable, "the target does not answer ARP there, or has no route")
        }
        IcmpMeaning::NetworkUnreachable => (CauseCode::NoRoute, "it has no route onward"),
        IcmpMeaning::TimeExceeded => (CauseCode::NoRoute, "the routes to it form a loop"),
        IcmpMeaning::TooBig | IcmpMeaning::Other { .. } => return None,
    };
    let summary = format!(
        "The {request} left this node for {target}, and {} answered with ICMP {}: most likely {meaning}.",
        error.sender,
        error.meaning()
    );
    let fix = Fix::new(format!("The fault is beyond this node. Run this on {}.", case.far_node()))
        .command(case.watch_command(), None);
    Some(
        Cause::new(code, Certainty::Inferred, summary)
            .because(format!("Nothing on this node stopped the {request}."))
            .fix(fix),
    )
}
