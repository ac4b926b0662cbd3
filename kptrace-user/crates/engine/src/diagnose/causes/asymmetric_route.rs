//! A SYN-ACK that this node drops, and whose SYN went another way.

use model::net::Hook;

use super::*;
use crate::diagnose::pods;

pub const FINDER: Finder = Finder::stops(Stage::End, find);

fn find(case: &Case) -> Option<Cause> {
    let dropped = case.packet_drop()?;
    // A pod's SYN must come through its node, so that one came before the watch.
    if case.link(dropped.seen.event.input.as_ref()?.index).is_some_and(|link| pods::is_toward_pods(case, link)) {
        return None;
    }
    let mut cause = match case.netfilter_drop() {
        // Before conntrack, it may be the reply of a connection that was translated here, and is not selected.
        Some(_) if dropped.known_hook()? == Hook::Prerouting => return None,
        Some(_) => firewall::find(case)?,
        None => reverse_path_filter::find(case)?,
    };
    let (client, server) = (case.client().ip, case.destination().ip);
    cause.summary += " Its SYN did not come through this node, so the route is asymmetric.";
    cause.fix.summary = format!(
        "Make both directions take one way: route {server} through this node on the side of {client}, or route {client} around it on the side of {server}. Or else: {}",
        cause.fix.summary
    );
    Some(cause.because(
        "No such SYN was seen here, and conntrack has no entry for the connection, which makes the SYN-ACK invalid.",
    ))
}
