use super::*;
use crate::{
    net::{Family, Hook},
    observation::Place,
};

pub fn find(case: &Case) -> Option<Cause> {
    let fall = case.plain_fall().filter(|fall| matches!(fall.reason(), "IP_INADDRERRORS" | "NOT_SPECIFIED"))?;
    fall.before.filter(|before| matches!(before.place, Place::Passed(Hook::Prerouting) | Place::Received))?;
    let to = fall.seen.outermost().destination;
    let input = fall.seen.sighting.input.as_ref().filter(|_| !case.is_local(to.ip))?;
    // A bridge's port passes frames on whatever the setting is.
    if case.link(input.index)?.master.is_some() {
        return None;
    }
    let is_off = |path: &String| case.facts.sysctl(path.clone()) == Some(&0);
    let setting = match to.family() {
        Family::Ipv6 => Some("net/ipv6/conf/all/forwarding".into()).filter(is_off)?,
        Family::Ipv4 => {
            let device = Some(format!("net/ipv4/conf/{}/forwarding", input.name)).filter(is_off)?;
            Some("net/ipv4/ip_forward".into()).filter(is_off).unwrap_or(device)
        }
    };
    let what = match fall.direction() {
        Direction::Request if case.journey.dnat.is_some() => {
            format!("This node translates the SYN to {}", case.target_name())
        }
        _ => format!("The {} is bound for {}", fall.packet_name(), to.ip),
    };
    let summary = format!(
        "{what}, but {} forwarding is off for packets from {}, so the kernel drops it.",
        to.family(),
        input.name
    );
    let fix = Fix::new("Turn forwarding on, and find what turned it off.").sysctl(&setting, 1, 0);
    let cause = case
        .cause(CauseCode::ForwardingDisabled, summary)
        .at(fall)
        .because(format!("{} is 0.", setting.replace('/', ".")));
    Some(cause.because(case.drop_evidence(fall)).because("The FORWARD chains never ran.").fix(fix))
}
