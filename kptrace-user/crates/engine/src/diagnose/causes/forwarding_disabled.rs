use crate::diagnose::words;
use model::{
    event::Place,
    net::{Family, Hook},
};

use super::*;

pub const FINDERS: &[Finder] = &[Finder::stops(Stage::Forwarding, find)];

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let dropped =
        case.non_netfilter_drop().filter(|dropped| matches!(dropped.reason(), "IP_INADDRERRORS" | "NOT_SPECIFIED"))?;
    dropped.before.filter(|before| matches!(before.place, Place::Passed(Hook::Prerouting) | Place::Received))?;
    let to = dropped.seen.outermost().destination;
    let input = dropped.seen.event.input.as_ref().filter(|_| case.is_local(to.ip) == Some(false))?;
    // A bridge's port passes frames on whatever the setting is.
    if case.link(input.index)?.master.is_some() {
        return None;
    }
    let is_off = |path: &String| case.facts.sysctl(path.clone()).known() == Some(&Some(0));
    let setting = forwarding_switch(to.family(), &input.name, is_off)?;
    let what = match dropped.direction() {
        Direction::Request if case.transmission.dnat.is_some() => {
            format!("This node translates the {request} to {}", case.target_name())
        }
        _ => format!("The {} is bound for {}", dropped.packet_name(), to.ip),
    };
    let summary = format!(
        "{what}, but {} forwarding is off for packets from {}, so the kernel drops it.",
        to.family(),
        input.name
    );
    let fix = Fix::new("Turn forwarding on, and find what turned it off.").sysctl(&setting, 1, 0);
    let cause = Cause::new(CauseCode::ForwardingDisabled, Certainty::Observed, summary)
        .at(dropped)
        .because(format!("{} is 0.", setting.replace('/', ".")));
    Some(cause.also(words::drop_evidence(case, dropped)).because("The FORWARD chains never ran.").fix(fix))
}

/// The path of the sysctl that keeps a device's packets from being forwarded, if one does.
pub fn forwarding_switch(family: Family, device: &str, is_off: impl Fn(&String) -> bool) -> Option<String> {
    match family {
        Family::Ipv6 => Some("net/ipv6/conf/all/forwarding".into()).filter(&is_off),
        Family::Ipv4 => {
            let own = Some(format!("net/ipv4/conf/{device}/forwarding")).filter(&is_off)?;
            Some("net/ipv4/ip_forward".into()).filter(&is_off).or(Some(own))
        }
    }
}
