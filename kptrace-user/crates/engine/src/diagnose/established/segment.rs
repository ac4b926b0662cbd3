//! Puts a connection's incidents into the form that the causes know: the packet events of one transmission.

use std::time::Duration;

use model::{
    event::{Device, Packet, PacketEvent, Place, Selected},
    facts::Facts,
    incident::{Connection, Incident, Kind},
    input::Start,
    net::{Address, Mark, Namespace, Protocol, Tuple},
    report::{Direction, Phase, Scope, Step},
};

use crate::{
    attempt::{Attempt, PathEvent, Transmission, TransmissionEvents},
    diagnose::{assessment, path},
};

/// Longer than a packet takes from its arrival to a rule.
const WAY_IN: Duration = Duration::from_micros(500);

/// Other nodes may share this kernel, so a namespace counts only as the pod of one end.
pub fn scope(connection: &Connection, namespace: Namespace, start: &Start, facts: Facts) -> Option<Scope> {
    if namespace == start.namespace {
        return Some(Scope::Node);
    }
    let wiring = facts.wiring(namespace).known()?.as_ref().filter(|wiring| !wiring.is_uplink)?;
    let ends = [(connection.translated.destination, Scope::Pod), (connection.tuple.source, Scope::ClientPod)];
    ends.into_iter().find(|(end, _)| wiring.addresses.contains(&end.ip)).map(|(_, scope)| scope)
}

pub fn reason<'a>(incident: &'a Incident, facts: Facts) -> Option<&'a str> {
    assessment::reason(incident.drop()?, facts)
}

/// The drop with the arrival that must have come before it, or else the segments that were seen.
pub fn attempt(
    connection: &Connection,
    shown: &[(Scope, &Incident)],
    dropped: Option<&Incident>,
    facts: Facts,
) -> Attempt {
    let events: Vec<_> = match dropped {
        Some(dropped) => {
            let event = PacketEvent { tuple: own_tuple(dropped), ..event(dropped) };
            arrival(dropped, &event, facts).into_iter().chain([event]).collect()
        }
        None => shown.iter().filter(|(_, it)| it.drop().is_none()).map(|(_, it)| event(it)).collect(),
    };
    let started = events.first().map_or(connection.first_seen, |first| first.time);
    let only = TransmissionEvents { started, events, ..TransmissionEvents::default() };
    let sequence = connection.sequence.unwrap_or(0);
    let mut attempt = Attempt::new(Protocol::Tcp, sequence, connection.tuple, only);
    attempt.phase = Phase::Established;
    attempt
}

pub fn transmission<'a>(
    attempt: &'a Attempt,
    Connection { tuple, translated, .. }: &Connection,
    scope_of: impl Fn(Namespace) -> Option<Scope>,
    facts: Facts,
) -> Transmission<'a> {
    Transmission {
        dnat: Some(translated.destination).filter(|target| *target != tuple.destination),
        snat: Some(translated.source).filter(|source| *source != tuple.source),
        is_replied: false,
        ..Transmission::new(attempt, attempt.latest(), scope_of, |drop| assessment::reason(drop, facts))
    }
}

pub fn step(scope: Scope, incident: &Incident, start: &Start, facts: Facts) -> Step {
    path::lone_step(&PathEvent { scope, event: &event(incident), reason: reason(incident, facts) }, start.clock)
}

fn event(incident: &Incident) -> PacketEvent {
    let packet = match (incident.kind, incident.direction) {
        (Kind::IcmpError { error, .. }, _) => Packet::IcmpError(error),
        (Kind::Reset, Direction::Request) => Packet::ClientReset,
        (Kind::Reset, Direction::Reply) => Packet::Reset,
        (_, Direction::Request) => Packet::Segment,
        (_, Direction::Reply) => Packet::ServerSegment,
    };
    let device = |is_output| incident.device.clone().filter(|_| is_output == (incident.place == Place::Sent));
    PacketEvent {
        time: incident.time,
        place: incident.place.clone(),
        namespace: incident.namespace,
        buffer: 0,
        sequence: incident.segment.sequence,
        packet,
        tuple: incident.tuple,
        tunnel: incident.tunnel,
        origin: None,
        conntrack: incident.conntrack,
        input: device(false),
        output: device(true),
        mark: incident.mark,
        selected: Selected::No,
        listener: None,
        server: None,
        mss: None,
        udp: None,
        headers: incident.headers.clone(),
    }
}

/// Rules see an ICMP error's own addresses, and not those that it quotes.
fn own_tuple(incident: &Incident) -> Tuple {
    let Kind::IcmpError { error, .. } = incident.kind else { return incident.tuple };
    Tuple { source: Address { ip: error.sender, port: 0 }, destination: Address { port: 0, ..incident.tuple.source } }
}

fn arrival(dropped: &Incident, event: &PacketEvent, facts: Facts) -> Option<PacketEvent> {
    let index = Some(dropped.input_index).filter(|_| !dropped.is_locally_made())?;
    let listed = || {
        let link = facts.inside(dropped.namespace?).links(()).known()?.iter().find(|link| link.index == index)?;
        Some(Device { index, name: link.name.clone(), mtu: 0 })
    };
    let Connection { tuple, translated, .. } = dropped.connection;
    // Only a packet that has been through conntrack can have been translated.
    let is_as_it_came = dropped.conntrack == model::event::Conntrack::None || dropped.tunnel.is_some();
    let tuple = match event.packet {
        Packet::Segment if !is_as_it_came && event.tuple != translated => tuple,
        Packet::ServerSegment if !is_as_it_came => translated.reversed(),
        _ => event.tuple,
    };
    let input = dropped.device.clone().filter(|device| device.index == index).or_else(listed);
    Some(PacketEvent {
        time: event.time - WAY_IN,
        place: Place::Received,
        tuple,
        input,
        mark: Mark(0),
        ..event.clone()
    })
}
