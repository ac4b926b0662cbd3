//! An attempt among so many others that it is evicted before its SYN comes again.

use std::time::Duration;

use model::{
    event::PacketEvent,
    input::Input,
    report::{CauseCode, Loss, Record, Report, StatusEvent},
};

use super::Run;

/// Puts copies of the first transmission, with other sequence numbers, between it and the second.
fn crowded(name: &str, others: u32) -> Run {
    let mut run = Run::scenario(name);
    let first = run.events().next().unwrap().time;
    let pause = first + Duration::from_millis(500);
    let model: Vec<PacketEvent> = run.events().filter(|event| event.time < pause).map(|event| event.clone()).collect();
    let is_later = |input: &Input| match input {
        Input::Packet(event) => event.time > pause,
        Input::Tick(now) => *now > pause,
        _ => false,
    };
    let at = run.inputs.iter().position(is_later).unwrap();
    let copies = (1..=others).flat_map(|number| {
        let copy =
            move |event: &PacketEvent| PacketEvent { sequence: event.sequence.wrapping_add(number), ..event.clone() };
        model.iter().map(copy).map(Input::Packet).chain([Input::Tick(pause)])
    });
    run.inputs.splice(at..at, copies);
    run
}

/// The closing records of the first attempt, and the totals of attempts, failures and losses.
fn closings(run: &Run) -> (Vec<Report>, (u64, u64, Loss)) {
    let records = run.play(|_| {});
    let is_first = |report: &&std::sync::Arc<Report>| report.id.ends_with("-1");
    let closed = recording::sample::closed(&records).iter().filter(is_first).map(|it| (**it).clone()).collect();
    let Some(Record::Status(end)) = records.last() else { panic!("there is no end") };
    let StatusEvent::End { attempts, failures, lost } = end.event else { panic!("there is no end") };
    (closed, (attempts, failures, lost))
}

#[test]
fn a_lost_reply_is_found_after_its_attempt_was_closed_as_answered() {
    let (closed, (attempts, failures, lost)) = closings(&crowded("reply-lost", 2000));
    let [answered, failed] = &closed[..] else { panic!("{closed:?}") };
    assert_eq!((answered.cause.is_none(), failed.cause.as_ref().unwrap().code), (true, CauseCode::ReplyLost));
    assert_eq!((failed.time, failed.syns), (answered.time, 2));
    assert_eq!((attempts, failures, lost), (2001, 1, Loss::default()));
}

#[test]
fn a_syn_that_is_dropped_again_is_no_new_attempt_and_no_new_record() {
    let (closed, (attempts, failures, lost)) = closings(&crowded("silent-master", 7000));
    let [only] = &closed[..] else { panic!("{closed:?}") };
    assert_eq!((only.cause.as_ref().unwrap().code, only.syns), (CauseCode::FirewallDrop, 1));
    assert_eq!((attempts, failures, lost), (7001, 7001, Loss::default()));
}

#[test]
fn only_so_many_failures_stay_open_for_their_next_syn() {
    for (others, stays_open) in [(2000, true), (3000, false)] {
        let (closed, totals) = closings(&crowded("silent-master", others));
        let [only] = &closed[..] else { panic!("{closed:?}") };
        assert_eq!(only.syns > 1, stays_open);
        assert_eq!(totals, (u64::from(others) + 1, u64::from(others) + 1, Loss::default()));
    }
}

#[test]
fn an_attempt_that_is_judged_before_its_time_is_counted() {
    let (_, (attempts, _, lost)) = closings(&crowded("no-reply", 3000));
    assert_eq!(attempts, 3001);
    assert!(lost.closed_early > 0);
}
