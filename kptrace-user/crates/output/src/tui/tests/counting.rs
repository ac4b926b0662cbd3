//! What the records add up to.

use model::report::Record;

use super::{Bench, records::*};
use crate::stats::{KEPT, MAX_GROUPS, MAX_PORT_GROUPS, Tally};
use crate::tui::view::Pane;

fn tally(bench: &Bench) -> (u64, u64) {
    let tally = Tally::of(&bench.stats.groups);
    (tally.answered, tally.failed)
}

#[test]
fn a_revision_moves_the_counts() {
    let mut bench = Bench::live([dropped(1, 58), dropped(2, 59)].map(attempt));
    bench.add([attempt(answered(2, 59, 0)), Record::Closed(answered(2, 59, 0).into())]);
    assert_eq!(tally(&bench), (1, 1));
    assert_eq!(bench.scene().list(Pane::Attempts).rows.len(), 2);
    assert_eq!(bench.scene().told.unwrap().id, "run-1", "a superseded story is no example");

    bench.add([attempt(answered(1, 58, 0))]);
    assert_eq!(tally(&bench), (2, 0));
    assert!(bench.scene().list(Pane::Causes).rows.is_empty());
    assert!(bench.screen((80, 24)).contains("Answered 2 (0.2/s)   Failed 0 (0.0/s)"));
}

#[test]
fn a_revision_counts_even_after_its_attempt_has_left_the_list() {
    let mut bench = Bench::live((0..2 * KEPT as u32).map(|number| attempt(answered(number, 1, 0))));
    bench.add([attempt(dropped(0, 1))]);
    assert_eq!(tally(&bench), (2 * KEPT as u64 - 1, 1));
}

#[test]
fn the_last_word_makes_up_for_a_lost_revision() {
    let bench = Bench::live([attempt(answered(1, 1, 0)), Record::Closed(dropped(1, 1).into())]);
    assert_eq!(tally(&bench), (0, 1));
}

#[test]
fn healthy_traffic_flushes_no_failure() {
    let healthy = (1..=3 * KEPT as u32).map(|number| answered(number, 2, 0));
    let snapshot = Bench::live([dropped(0, 1)].into_iter().chain(healthy).map(attempt)).snapshot();
    assert_eq!(snapshot.attempts.len(), KEPT + 1);
    assert_eq!(snapshot.attempts[KEPT].report.id, "run-0");
}

#[test]
fn a_port_scan_leaves_room_for_services() {
    let mut bench = Bench::live((0..1000).map(|number| attempt(refused(number, 1, 30000 + number as u16))));
    bench.add([attempt(answered(1000, 2, 0))]);
    assert_eq!((bench.stats.groups.len(), tally(&bench)), (MAX_PORT_GROUPS + 2, (1, 1000)));
    assert_eq!(bench.scene().list(Pane::Services).rows.last().unwrap().subject.name(), "shop/web");
}

#[test]
fn endless_endpoints_are_counted_in_bounded_room() {
    let bench = Bench::live((0..MAX_GROUPS as u32 + 50).map(|number| {
        let mut report = answered(number, 1, 0);
        report.dnat.as_mut().unwrap().port = number as u16;
        attempt(report)
    }));
    assert_eq!((bench.stats.groups.len(), tally(&bench)), (MAX_GROUPS + 1, (MAX_GROUPS as u64 + 50, 0)));
}

#[test]
fn rates_go_by_the_times_of_the_records() {
    let records = || (0..40).map(|number| attempt(answered(number, 1 + i64::from(number / 4), 0)));
    assert!(Bench::new(true, records()).screen((80, 24)).contains("Answered 40 (4.0/s)"));
    assert!(Bench::live(records()).screen((80, 24)).contains("Answered 40 (0.0/s)"));
}
