//! Turns a transmission's packet events into the steps of a report: one for each device and each hook.

use model::{
    event::{Packet, Place},
    report::{Step, StepPacket, StepPlace, StepTunnel, StepVerdict},
    time::Clock,
};

use crate::attempt::{PacketPath, PathEvent, Transmission};

pub fn steps(transmission: &Transmission, clock: Clock) -> Vec<Step> {
    let mut steps = Vec::with_capacity((transmission.request.len() + transmission.reply.len()) * 2 / 3 + 1);
    add_path(&mut steps, &transmission.request, !transmission.has_answer(), clock);
    add_path(&mut steps, &transmission.reply, true, clock);
    steps
}

/// The step of a packet that was seen outside any hook.
pub fn lone_step(seen: &PathEvent, clock: Clock) -> Step {
    let (place, verdict) = match seen.place {
        Place::Received => (StepPlace::Received, StepVerdict::Passed),
        Place::Dropped(_) => (StepPlace::Kernel, StepVerdict::Dropped),
        _ => (StepPlace::Sent, StepVerdict::Passed),
    };
    step(place, verdict, seen, seen, clock)
}

fn add_path(steps: &mut Vec<Step>, path: &PacketPath, shows_drop: bool, clock: Clock) {
    let mut events = path.iter().filter(|seen| shows_drop || seen.drop().is_none()).peekable();
    while let Some(first) = events.next() {
        let (place, last, verdict) = match first.place {
            Place::Received => (StepPlace::Received, first, StepVerdict::Passed),
            Place::Sent => (StepPlace::Sent, first, StepVerdict::Passed),
            Place::Dropped(_) => (StepPlace::Kernel, first, StepVerdict::Dropped),
            Place::Passed(hook) => (StepPlace::Hook(hook), first, StepVerdict::Passed),
            Place::Entered(hook) => {
                match events.next_if(|next| next.place == Place::Passed(hook) || next.drop().is_some()) {
                    Some(last) if last.drop().is_some() => (StepPlace::Hook(hook), last, StepVerdict::Dropped),
                    Some(last) => (StepPlace::Hook(hook), last, StepVerdict::Passed),
                    None => (StepPlace::Hook(hook), first, StepVerdict::Taken),
                }
            }
        };
        steps.push(step(place, verdict, first, last, clock));
    }
}

fn step(place: StepPlace, verdict: StepVerdict, first: &PathEvent, last: &PathEvent, clock: Clock) -> Step {
    let (packet, icmp) = match last.packet {
        Packet::Syn => (StepPacket::Syn, None),
        Packet::SynAck => (StepPacket::SynAck, None),
        Packet::Datagram => (StepPacket::Datagram, None),
        Packet::Reply => (StepPacket::Reply, None),
        Packet::Segment => (StepPacket::Segment, None),
        Packet::ServerSegment => (StepPacket::ServerSegment, None),
        Packet::Reset | Packet::ClientReset => (StepPacket::Reset, None),
        Packet::IcmpError(error) => (StepPacket::IcmpError, Some(error.meaning().to_string())),
    };
    Step {
        time: clock.timestamp(last.time),
        node: None,
        scope: last.scope,
        place,
        packet,
        verdict,
        in_device: first.input.as_ref().map(|device| device.name.clone()),
        out_device: first.output.as_ref().map(|device| device.name.clone()),
        source: last.tuple.source,
        destination: last.tuple.destination,
        mark: last.mark,
        tunnel: last.tunnel.map(|tunnel| StepTunnel {
            kind: tunnel.kind,
            source: tunnel.outer.tuple.source,
            destination: tunnel.outer.tuple.destination,
        }),
        icmp,
        drop_reason: last.reason.map(Into::into),
        headers: last.headers.clone(),
    }
}
