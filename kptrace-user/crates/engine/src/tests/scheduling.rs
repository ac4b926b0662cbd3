//! When an attempt is reported, revised and closed.

use std::time::Duration;

use model::{
    input::Input,
    report::{CauseCode, Loss, NoteCode, Outcome, Record, StatusEvent},
    time::Moment,
};

use super::Run;
use crate::{Engine, PATIENCE};

/// An engine that has seen the scenario's packets, and no fact. With the time of the last packet.
fn after_packets(name: &str, limit: Duration) -> (Engine, Moment, Run) {
    let mut run = Run::scenario(name);
    let (mut engine, first) = (Engine::new(run.start.clone()), run.events().next().unwrap().time);
    let events: Vec<_> =
        run.events().filter(|event| event.time.since(first) < limit).map(|event| event.clone()).collect();
    let last = events.last().unwrap().time;
    events.into_iter().for_each(|event| engine.feed(Input::Packet(event)));
    engine.records.clear();
    (engine, last, run)
}

const FIRST_SYN: Duration = Duration::from_millis(500);

/// What a tick gives, when no fact can be read.
fn tick_without_facts(engine: &mut Engine, now: Moment) -> Vec<Record> {
    engine.feed(Input::Tick(now));
    while !engine.needs.is_empty() {
        let needs = std::mem::take(&mut engine.needs);
        engine.give_up(needs);
    }
    std::mem::take(&mut engine.records)
}

#[test]
fn a_syn_is_unanswered_only_after_a_second() {
    let (mut engine, last, _) = after_packets("no-reply", FIRST_SYN);
    assert!(tick_without_facts(&mut engine, last + PATIENCE / 2).is_empty());
    let records = tick_without_facts(&mut engine, last + PATIENCE);
    assert!(matches!(&records[..], [Record::Attempt(report)] if report.outcome == Outcome::Unanswered));
}

#[test]
fn a_report_waits_two_seconds_for_its_facts_and_is_revised_when_they_come() {
    let (mut engine, last, mut run) = after_packets("no-listener", FIRST_SYN);
    let asked_at = last + Duration::from_millis(10);
    for (delay, records) in [(0, 0), (1999, 0), (2000, 1)] {
        engine.feed(Input::Tick(asked_at + Duration::from_millis(delay)));
        assert_eq!(engine.records.len(), records, "after {delay} ms");
    }
    run.facts().for_each(|fact| engine.feed(Input::Fact(fact.clone())));
    let records = tick_without_facts(&mut engine, asked_at + Duration::from_millis(2001));
    let [Record::Attempt(early), Record::Attempt(late)] = &records[..] else { panic!("{records:?}") };
    let codes = [early, late].map(|report| report.cause.as_ref().unwrap().code);
    assert_eq!((&early.id, codes), (&late.id, [CauseCode::KernelDrop, CauseCode::NoListener]));
}

#[test]
fn an_attempt_closes_once_when_it_has_been_quiet() {
    let (mut engine, last, _) = after_packets("healthy", FIRST_SYN);
    assert!(matches!(tick_without_facts(&mut engine, last + Duration::from_secs(4))[..], [Record::Attempt(_)]));
    assert!(matches!(tick_without_facts(&mut engine, last + Duration::from_secs(5))[..], [Record::Closed(_)]));
    engine.finish();
    let [Record::Status(end)] = &engine.records[..] else { panic!("{:?}", engine.records) };
    assert!(matches!(end.event, StatusEvent::End { attempts: 1, failures: 0, .. }));
}

#[test]
fn an_attempt_with_lost_events_gets_no_cause() {
    let mut run = Run::scenario("silent-master");
    let time = run.events().next().unwrap().time;
    run.inputs.insert(
        0,
        Input::Lost { loss: Loss { events: 1, ..Loss::default() }, from: time, to: time + Duration::from_secs(60) },
    );
    let report = run.report();
    assert_eq!((report.outcome, report.cause.is_none()), (Outcome::Unknown, true));
    assert!(report.notes.iter().any(|note| note.code == NoteCode::EventsLost));
}

#[test]
fn a_skipped_run_withholds_only_what_rests_on_having_seen_nothing() {
    let cases = [
        ("silent-master", Some(CauseCode::FirewallDrop)),
        ("target-port-closed", Some(CauseCode::TargetPortClosed)),
        ("reply-lost", Some(CauseCode::ReplyLost)),
        ("no-reply", None),
        ("accept-queue-full-in-pod", None),
    ];
    for (name, expected) in cases {
        let mut run = Run::scenario(name);
        let from = run.events().next().unwrap().time;
        run.inputs.insert(0, Input::Skipped { runs: 1, from, to: from + Duration::from_secs(60) });
        assert_eq!(run.report().cause.as_ref().map(|cause| cause.code), expected, "{name}");
    }
}

#[test]
fn after_a_stop_no_new_attempt_is_taken() {
    let mut run = Run::scenario("healthy");
    run.inputs.insert(0, Input::Stop);
    assert!(run.play(|_| {}).iter().all(|record| matches!(record, Record::Status(_))));
}

#[test]
fn silence_is_told_unless_something_was_lost() {
    for (syns, is_told) in [(0, true), (1, false)] {
        let start = Run::scenario("healthy").start;
        let (now, mut engine) = (start.clock.moment, Engine::new(start));
        engine.feed(Input::Lost { loss: Loss { syns, ..Loss::default() }, from: now, to: now });
        let records = tick_without_facts(&mut engine, now + Duration::from_secs(5));
        let is_silence =
            |it: &Record| matches!(it, Record::Status(it) if matches!(it.event, StatusEvent::Silence { .. }));
        assert_eq!(records.iter().any(is_silence), is_told);
    }
}
