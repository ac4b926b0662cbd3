//! Connections that failed after their handshake, and the same with their incidents changed.

use std::{collections::BTreeMap, time::Duration};

use model::{
    incident::{Incident, Kind},
    input::Input,
    report::{Cause, CauseCode, CauseCode::*, Direction, Loss, Record},
    time::Moment,
};
use proptest::prelude::*;

use super::{Run, words};

/// Each with words that its cause must have.
const CAUSES: [(CauseCode, &str); 7] = [
    (ConntrackInvalid, "ahead of"),
    (ConntrackLost, "keepalives"),
    (EndpointGone, "has left kube-system/db"),
    (FirewallDrop, "dropped again"),
    (MtuBlackHole, "adds 50 bytes"),
    (ReceiveBufferFull, "not reading"),
    (TooBigBlocked, "carries 1300"),
];

fn run(code: CauseCode) -> Run {
    Run::of(&format!("established/{code}.recording"))
}

fn incidents(run: &mut Run) -> impl Iterator<Item = &mut Incident> {
    run.inputs.iter_mut().filter_map(|input| if let Input::Incident(it) = input { Some(&mut **it) } else { None })
}

/// By the client's port.
fn causes(run: &Run) -> BTreeMap<u16, Cause> {
    let closed = recording::sample::closed(&run.play(|_| {}));
    closed.iter().filter_map(|report| Some((report.client.port, report.late_cause()?.clone()))).collect()
}

#[test]
fn each_fault_gets_its_cause() {
    for (code, expected) in CAUSES {
        let causes = causes(&run(code));
        assert!(
            causes.values().any(|cause| cause.code == code && words(cause).contains(expected)),
            "{code}: {causes:#?}"
        );
    }
}

#[test]
fn a_cause_comes_within_three_seconds_of_the_first_incident_or_retransmission() {
    for (code, _) in CAUSES {
        let mut run = run(code);
        let began = |it: &mut Incident| match it.kind {
            Kind::Retransmission | Kind::Gap | Kind::ZeroWindow => it.sender.stuck_since,
            _ => it.time,
        };
        // A client that pauses its download is no fault.
        let is_of_fault = |it: &&mut Incident| (it.kind, it.direction) != (Kind::ZeroWindow, Direction::Request);
        let limit = incidents(&mut run).filter(is_of_fault).map(began).min().unwrap() + Duration::from_millis(2800);
        let late = run.inputs.iter().position(|input| matches!(input, Input::Tick(now) if *now > limit));
        run.inputs.truncate(late.unwrap_or(usize::MAX));
        assert!(causes(&run).values().any(|cause| cause.code == code), "{code}");
    }
}

#[test]
fn a_stall_that_ends_in_time_is_not_reported() {
    let mut run = run(EndpointGone);
    let mut stalls = incidents(&mut run).filter(|it| it.kind == Kind::Retransmission);
    let first = stalls.next().unwrap().time;
    // Each later retransmission becomes the server's acknowledgement.
    for later in stalls.filter(|it| it.time.since(first) > Duration::from_millis(100)) {
        (later.kind, later.direction) = (Kind::Progress, Direction::Reply);
    }
    let records = run.play(|_| {});
    assert!(records.iter().all(|record| !matches!(record, Record::Attempt(report) if report.cause.is_some())));
}

#[test]
fn a_stall_is_not_reported_if_its_end_may_have_been_lost() {
    let (mut run, loss) = (run(EndpointGone), Loss { events: 1, ..Loss::default() });
    run.inputs.insert(0, Input::Lost { loss, from: Moment(0), to: Moment(u64::MAX) });
    assert!(causes(&run).is_empty());
}

#[test]
fn the_mtu_is_not_blamed_where_full_segments_have_passed() {
    let mut run = run(MtuBlackHole);
    incidents(&mut run).for_each(|it| it.sender.largest_passed = 1450);
    assert_eq!(Vec::from_iter(causes(&run).values().map(|cause| cause.code)), [NoReply]);
}

#[test]
fn a_stall_is_not_believed_where_acknowledgements_take_another_way() {
    let mut run = run(MtuBlackHole);
    incidents(&mut run).for_each(|it| it.sender.acknowledged = it.sender.stuck_at.wrapping_sub(5000));
    assert!(causes(&run).is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, ..model::testing::seeded() })]

    #[test]
    fn with_fewer_incidents_no_other_connection_fails_and_each_record_is_closed(
        (code, _) in prop::sample::select(&CAUSES[..]),
        are_kept: [bool; 32],
    ) {
        let mut run = run(code);
        let (whole, mut are_kept) = (causes(&run), are_kept.into_iter().cycle());
        run.inputs.retain(|input| !matches!(input, Input::Incident(it) if it.kind != Kind::Progress) || are_kept.next() == Some(true));
        prop_assert!(causes(&run).keys().all(|port| whole.contains_key(port)));
        let records = run.play(|_| {});
        let closed = recording::sample::closed(&records);
        for record in &records {
            if let Record::Attempt(report) = record {
                prop_assert_eq!(closed.iter().filter(|it| it.id == report.id).count(), 1);
            }
        }
    }
}
