//! `too-big-blocked` and `mtu-black-hole`: large segments fail, and their sender never learns why.

use model::{
    event::{IcmpMeaning, Place, TunnelKind},
    incident::{Incident, Kind},
    net::Family,
    report::{Cause, CauseCode, Certainty, Fix},
    text,
};
use rules::owner::{Opening, raw};

use super::Late;
use crate::diagnose::{decision::Decision, words};

/// A packet up to this size fits every path that works at all.
const SMALL: u16 = 1200;
/// IPv6's least, which nearly every path carries even inside a tunnel.
const SAFE_MTU: u16 = 1280;
/// A segment is full if it is within this of its device's MTU.
const SLACK: u32 = 100;
/// A sender whose full segments all vanish cannot get further ahead than its first window.
const MAX_GAP: u32 = 65_536;

/// The MTU that an ICMP error tells of.
pub fn too_big(incident: &Incident) -> Option<u16> {
    let Kind::IcmpError { error, mtu } = incident.kind else { return None };
    (error.meaning() == IcmpMeaning::TooBig).then_some(mtu)
}

pub(super) fn too_big_blocked(late: &Late) -> Option<Cause> {
    let stalled = late.stall().filter(|latest| latest.kind == Kind::Retransmission)?;
    let errors = late.incidents.iter().rev().filter(|(_, it)| it.direction == stalled.direction);
    let (error, mtu) = errors.into_iter().find_map(|(_, it)| Some((*it, too_big(it)?)))?;
    let Kind::IcmpError { error: icmp, .. } = error.kind else { return None };
    (stalled.segment.size > mtu).then_some(())?;
    let (case, (sender, receiver)) = (&late.case, late.ends(stalled.direction));
    let finder = if error.is_locally_made() { "This node".into() } else { icmp.sender.to_string() };
    let lead = format!(
        "Packets of {} bytes from {sender} are too big for the way to {receiver}, which carries {mtu}. {finder} says so with an ICMP error",
        stalled.segment.size
    );
    let advice = "Let ICMP's \"too big\" errors pass, since path MTU discovery needs them.";
    let dropped = case.netfilter_drop().filter(|_| late.dropped.is_some_and(|it| too_big(it).is_some()));
    let Some(dropped) = dropped else {
        let summary =
            format!("{lead}, but the sender does not act on it. Most likely the error is lost on its way there.");
        let cause = Cause::new(CauseCode::TooBigBlocked, Certainty::Inferred, summary).at((stalled.direction, None));
        let fix = Fix::new(format!(
            "{advice} Look at the sender's firewall, and at any security group or load balancer before it."
        ));
        return Some(cause.because("The error was not dropped on this node, and the same packet came again.").fix(fix));
    };
    let blocker = match &case.verdict {
        Some(verdict) => verdict.name(),
        None if dropped.is_on_node() => "a rule of this node".into(),
        None => "the pod's own firewall".into(),
    };
    let summary = format!("{lead}, but {blocker} drops that error, so the sender never makes them smaller.");
    let accept = |verdict: &Decision| {
        raw::accept_too_big(case, &verdict.id.chain.table.chain(verdict.base_chain()), case.family())
    };
    let opening = Opening { advice: advice.into(), ..case.verdict.as_ref().map(accept).unwrap_or_default() };
    let certainty = Certainty::observed_if(case.verdict.as_ref().is_none_or(Decision::is_observed));
    let candidates = case.suspects.names().into_iter().filter(|_| case.verdict.is_none());
    let cause = Cause::new(CauseCode::TooBigBlocked, certainty, summary).at((stalled.direction, dropped.known_hook()));
    let cause =
        cause.also(words::verdict_evidence(case)).also(candidates.map(|name| format!("It may have been {name}.")));
    Some(cause.fix(opening.into()))
}

pub(super) fn black_hole(late: &Late) -> Option<Cause> {
    let stalled = late.stall()?;
    let (Incident { segment, sender, .. }, departure) = (stalled, late.departure());
    let device = departure.unwrap_or(stalled).device.as_ref()?;
    let device_mtu = u16::try_from(device.mtu).unwrap_or(u16::MAX);
    let (passed, failed, evidence) = match stalled.kind {
        // What is not seen to leave may be lost inside this node, whatever its size.
        Kind::Retransmission if departure.is_some() => {
            let has_more = sender.next.wrapping_sub(segment.sequence) > segment.length.into();
            (has_more || u32::from(segment.size) + SLACK >= device.mtu).then_some(())?;
            let evidence =
                format!("It has left by {} again and again, and was neither acknowledged nor refused.", device.name);
            (sender.largest_passed, segment.size.min(device_mtu), evidence)
        }
        Kind::Gap => {
            let missing = segment.sequence.wrapping_sub(sender.stuck_at);
            let is_stray = late.on_node().any(|it| it.kind != Kind::Gap && it.segment.sequence == segment.sequence);
            (missing + SLACK >= device.mtu && missing <= MAX_GAP && !is_stray).then_some(())?;
            let evidence =
                format!("A short segment came by {}, and the {missing} bytes before it never did.", device.name);
            (sender.largest_passed.max(segment.size), device_mtu, evidence)
        }
        _ => return None,
    };
    let link = late.case.link(device.index);
    // A pod of this node has no path to it that could be too narrow.
    let is_to_pod = link.is_some_and(|link| crate::diagnose::pods::is_toward_pods(&late.case, link));
    if failed <= SMALL || passed >= failed || is_to_pod || stalled.place == Place::Sent && link.is_none() {
        return None;
    }
    let (from, to) = late.ends(stalled.direction);
    let largest = match passed {
        0 => "no larger one has been seen to pass".into(),
        bytes => format!("the largest that passed had {bytes}"),
    };
    let summary = format!(
        "Full-size segments from {from} to {to} vanish beyond this node, with no ICMP error. Most likely the path's MTU is too small: \
         the smallest packet that was lost had {failed} bytes, and {largest}."
    );
    let tunnel = link.filter(|link| link.tunnel_port.is_some()).map(|link| {
        let overhead = TunnelKind::Vxlan.overhead(link.tunnel_source.map_or(Family::Ipv4, Family::of));
        format!(
            "{} adds {overhead} bytes, so the network between the nodes must carry {}.",
            link.name,
            u32::from(failed) + overhead
        )
    });
    let mtu = passed.max(SAFE_MTU.min(failed - 1));
    let fix = Fix::new(format!(
        "Raise the MTU on the path, or set the MTU to {mtu} in the CNI's configuration. kptrace check --mtu measures the largest that works."
    ));
    let set = |mtu| format!("ip link set {} mtu {mtu}", text::word(&device.name));
    // A device whose MTU is below IPv6's least loses its IPv6 addresses.
    let fix = match link.is_some_and(|link| link.is_tunnel()) && departure.is_some() && mtu >= SAFE_MTU {
        true => {
            fix.command(set(u32::from(mtu)), set(device.mtu)).lasting("Lasts until the CNI makes the device again.")
        }
        false => fix,
    };
    let cause = Cause::new(CauseCode::MtuBlackHole, Certainty::Inferred, summary).at((stalled.direction, None));
    Some(cause.because(evidence).also(tunnel).fix(fix))
}
