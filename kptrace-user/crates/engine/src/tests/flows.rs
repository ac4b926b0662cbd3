//! A UDP flow of many queries, each a copy of one that a kernel saw.

use std::time::Duration;

use model::{
    event::PacketEvent,
    input::Input,
    report::{CauseCode, Outcome, Record},
};
use proptest::prelude::*;

use super::Run;

/// `pauses` are the milliseconds from each query to the next. Those for which `is_answered` is false lose their replies.
fn flow(pauses: &[u64], is_answered: impl Fn(usize) -> bool) -> Run {
    let mut run = Run::of("udp-healthy/iptables-nft/default.kpt");
    let exchange: Vec<PacketEvent> = run.events().map(|event| event.clone()).collect();
    let (mut copies, mut delay) = (Vec::new(), Duration::ZERO);
    for (number, pause) in (1..).zip(pauses) {
        delay += Duration::from_millis(*pause);
        let events = exchange.iter().filter(|event| !event.packet.is_reply() || is_answered(number as usize - 1));
        copies.extend(events.cloned().map(|mut event| {
            (event.time, event.sequence) = (event.time + delay, event.sequence.wrapping_add(2 * number));
            let udp = event.udp.as_mut().unwrap();
            (udp.count, udp.answers) = (udp.count + number, udp.answers.wrapping_add(2 * number));
            udp.dns.iter_mut().for_each(|dns| dns.id += number as u16);
            event
        }));
    }
    let end = exchange[0].time + delay + Duration::from_secs(3);
    copies.sort_by_key(|event| event.time);
    run.inputs.retain(|input| !matches!(input, Input::Tick(_) | Input::Stop));
    run.inputs.extend(copies.into_iter().flat_map(|event| [Input::Tick(event.time), Input::Packet(event)]));
    run.inputs.push(Input::Tick(end));
    run
}

fn revisions(run: &Run) -> usize {
    run.play(|_| {}).iter().filter(|record| matches!(record, Record::Attempt(_))).count()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..model::testing::seeded() })]

    #[test]
    fn a_flow_that_works_is_written_once(pauses in prop::collection::vec(prop_oneof![0..3_u64, 0..5000_u64], 1..30)) {
        let run = flow(&pauses, |_| true);
        let report = run.report();
        prop_assert_eq!((report.outcome, report.cause.is_none(), revisions(&run)), (Outcome::Answered, true, 1));
        prop_assert_eq!(report.udp.unwrap().datagrams as usize, pauses.len() + 1);
    }

    #[test]
    fn one_that_stops_working_is_written_twice(pauses in prop::collection::vec(1..1500_u64, 1..30), at: prop::sample::Index) {
        let run = flow(&pauses, |number| number < at.index(pauses.len()));
        prop_assert_eq!((run.cause().code, revisions(&run)), (CauseCode::NoReply, 2));
    }
}
