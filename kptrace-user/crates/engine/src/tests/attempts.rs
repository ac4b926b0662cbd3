//! Which packet events make one attempt.

use std::{collections::BTreeSet, time::Duration};

use model::{
    event::{CodeLocation, Drop, PacketEvent, Place},
    net::Hook,
    report::{Outcome, Scope},
};

use super::Run;
use crate::attempt::{Assembler, Transmission};

/// An empty assembler, and the events of a SYN that was translated, tunnelled and answered.
fn healthy() -> (Assembler, Vec<PacketEvent>) {
    let mut run = Run::scenario("healthy");
    (Assembler::new(run.start.namespace), run.events().map(|event| event.clone()).collect())
}

fn later(event: &PacketEvent, seconds: u64) -> PacketEvent {
    PacketEvent { time: event.time + Duration::from_secs(seconds), ..event.clone() }
}

#[test]
fn a_syn_stays_one_attempt_through_nat_and_a_tunnel() {
    let (mut assembler, events) = healthy();
    assert!(
        events.iter().any(|event| event.tunnel.is_some())
            && events.iter().any(|event| event.tuple.source != events[0].tuple.source)
    );
    let ids: BTreeSet<_> = events.into_iter().filter_map(|event| assembler.add_event(event)).collect();
    assert_eq!(ids.iter().map(|id| assembler.get(*id).syns).collect::<Vec<_>>(), [1]);
}

#[test]
fn a_scanners_one_sequence_number_does_not_join_its_probes() {
    let (mut assembler, events) = healthy();
    let mut other = PacketEvent { buffer: events[0].buffer + 1, ..events[0].clone() };
    other.tuple.destination.port += 1;
    assert_ne!(assembler.add_event(events[0].clone()), assembler.add_event(other));
}

#[test]
fn a_syn_sent_again_counts_though_its_arrival_was_not_seen() {
    let (mut assembler, events) = healthy();
    assert_eq!((&events[0].place, &events[1].place), (&Place::Received, &Place::Entered(Hook::Prerouting)));
    let ids = [events[0].clone(), events[1].clone(), later(&events[1], 1)].map(|event| assembler.add_event(event));
    assert_eq!(assembler.get(ids[2].unwrap()).syns, 2);
}

#[test]
fn endless_retransmissions_are_counted_and_not_kept() {
    let (mut assembler, events) = healthy();
    let id = (0..100).filter_map(|second| assembler.add_event(later(&events[0], second))).last().unwrap();
    assert_eq!((assembler.get(id).syns, assembler.observations()), (100, 3));
    assembler.remove(id);
    assert_eq!(assembler.observations(), 0);
}

#[test]
fn the_drop_of_a_packet_sockets_copy_is_no_drop() {
    for (buffer_offset, is_dropped) in [(0, true), (1, false)] {
        let (mut assembler, events) = healthy();
        let place = Place::Dropped(Drop {
            reason: Some("NOT_SPECIFIED".into()),
            location: CodeLocation(1),
            destination_mac: None,
        });
        assembler.add_event(events[0].clone());
        let id = assembler
            .add_event(PacketEvent { place, buffer: events[0].buffer + buffer_offset, ..events[0].clone() })
            .unwrap();
        let attempt = assembler.get(id);
        let transmission =
            Transmission::new(attempt, attempt.latest(), |_| Some(Scope::Node), |drop| drop.reason.as_deref());
        assert_eq!(transmission.packet_drop().is_some(), is_dropped);
    }
}

#[test]
fn other_nodes_on_the_same_kernel_are_left_out() {
    let mut run = Run::scenario("healthy");
    let node = run.start.namespace;
    assert!(run.events().any(|event| event.namespace != Some(node)));
    let report = run.report();
    assert!(report.outcome == Outcome::Answered && report.path.iter().all(|step| step.scope == Scope::Node));
}
