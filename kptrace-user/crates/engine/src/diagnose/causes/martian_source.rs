use super::*;
use crate::diagnose::words;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::SourceValidation, find)];

fn find(case: &Case) -> Option<Cause> {
    let dropped = case.non_netfilter_drop()?;
    let (source, is_named) = (dropped.seen.outermost().source.ip, dropped.reason() == "IP_LOCAL_SOURCE");
    if !(is_named || is_unnamed_in_routing(dropped)) || source.is_ipv6() || !case.is_local(source)? {
        return None;
    }
    let summary = format!(
        "The {} came in by {} from {source}, which is one of this node's own addresses, so the kernel dropped it.",
        dropped.packet_name(),
        dropped.device_name()
    );
    let fix = Fix::new(format!(
        "Find how {source} comes back from outside: another machine has that address too, or the node called a load balancer that keeps the source and chose this node, or IPVS holds that address on kube-ipvs0. \
         Have the balancer masquerade, or change one address."
    ));
    let cause = Cause::new(CauseCode::MartianSource, Certainty::observed_if(is_named), summary).at(dropped);
    Some(cause.also(words::drop_evidence(case, dropped)).fix(fix))
}

/// Before 6.13, a bad source has no reason of its own.
pub fn is_unnamed_in_routing(dropped: PacketDrop) -> bool {
    use model::{event::Place, net::Hook};
    dropped.reason() == "NOT_SPECIFIED"
        && dropped.before.is_some_and(|it| matches!(it.place, Place::Passed(Hook::Prerouting) | Place::Received))
}
