use model::event::PacketEvent;

use super::*;
use crate::{
    attempt::Transmission,
    diagnose::routing::{self, Choice, Question},
};

/// Two ways of one client's SYNs differ by fewer hops than this.
const MIN_HOPS: u8 = 16;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Routing, find)];

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    fn arrival<'a>(transmission: &Transmission<'a>) -> Option<&'a PacketEvent> {
        transmission.request.bare().next()
    }
    let all = &case.assessment.transmissions;
    let (first, last) = (arrival(all.first()?)?, arrival(all.last()?)?);
    let (most, least) = (first.time_to_live()?, last.time_to_live()?);
    if case.is_answered() || most.saturating_sub(least) < MIN_HOPS {
        return None;
    }
    let (to, from) = (last.tuple.destination.ip, last.input.as_ref()?);
    let summary = format!(
        "The {request} for {to} goes round in a loop: this node sends it on, and it comes back by {} until its TTL runs out.",
        from.name
    );
    let route = match routing::choose_route(&case.for_detail(), &Question::about(last)) {
        Some(Choice::Route(_, route)) => {
            Some(format!("This node's route for it is {}.", routing::route_words(case, route)))
        }
        _ => None,
    };
    let fix = Fix::new(format!(
        "Another machine routes {to} to this node, and this node routes it away. If the address should be here, restore its route or its Service. If not, remove the other machine's route. To see this node's: ip route get {to}"
    ));
    let cause = Cause::new(CauseCode::RoutingLoop, Certainty::Observed, summary);
    Some(
        cause
            .because(format!("The same {request} came with a TTL of {most}, and then of {least}."))
            .also(route)
            .fix(fix),
    )
}
