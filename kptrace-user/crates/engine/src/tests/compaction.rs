//! A stream of like attempts gives the same reports with the compactor as without it.

use std::{collections::BTreeMap, time::Duration};

use model::{
    event::{Packet, PacketEvent},
    facts::Answer,
    input::Input,
    net::Tuple,
    report::{CauseCode, Loss, Report},
    time::Moment,
};
use recording::sample;
use wire::recording::encoder::Encoder;

use super::Run;
use crate::Compactor;

const COPIES: u16 = 8;
const APART: Duration = Duration::from_millis(3);

/// The run's attempt again and again, each time from another port, and with no rule trace.
fn repeated(mut run: Run) -> Run {
    let events: Vec<_> = run.events().map(|event| event.clone()).collect();
    let syns = events.iter().filter(|event| event.packet == Packet::Syn);
    let ports: Vec<_> = syns.flat_map(|syn| [syn.tuple.source.port, syn.outermost().source.port]).collect();
    let copy = |event: &PacketEvent, number: u16| {
        let shift = |tuple: &mut Tuple| {
            for end in [&mut tuple.source, &mut tuple.destination] {
                end.port = end.port.wrapping_add(if ports.contains(&end.port) { number } else { 0 });
            }
        };
        let mut event = event.clone();
        event.origin.iter_mut().chain([&mut event.tuple]).for_each(shift);
        event.tunnel.iter_mut().for_each(|tunnel| shift(&mut tunnel.outer.tuple));
        event.headers = event.headers.iter().map(|byte| byte ^ number as u8).collect();
        (event.sequence, event.buffer) = (event.sequence ^ u32::from(number), event.buffer ^ u64::from(number));
        // Each takes a little longer than the one before.
        event.time =
            event.time + APART * number.into() + event.time.since(events[0].time).min(APART) / 50 * number.into();
        event
    };
    let mut timed: Vec<_> = (0..COPIES).flat_map(|number| events.iter().map(move |it| copy(it, number))).collect();
    timed.sort_by_key(|event| event.time);
    // Every fact is there from the start, as it is once attempts have been coming for a while.
    let facts = run.inputs.iter().filter(|input| matches!(input, Input::Fact(_))).cloned();
    let last = timed.last().map(|event| event.time).unwrap_or_default();
    let ending = [10, 1100, 2200].map(|milliseconds| Input::Tick(last + Duration::from_millis(milliseconds)));
    let stream = timed.into_iter().flat_map(|event| [Input::Tick(event.time), Input::Packet(event)]);
    run.inputs = facts.chain(stream).chain(ending).collect();
    run.start.setup.rule_trace = false;
    run
}

fn compacted(run: &Run) -> Run {
    let (mut compactor, mut inputs) = (Compactor::new(&run.start), Vec::new());
    let mut give = |input| inputs.push(input);
    run.inputs.iter().for_each(|input| compactor.add(input.clone(), &mut give));
    compactor.finish(&mut give);
    Run { start: run.start.clone(), inputs }
}

fn handshakes(run: &Run) -> usize {
    run.inputs.iter().filter(|input| matches!(input, Input::Handshake(_))).count()
}

/// Each attempt's last word, in every detail but its id.
fn reports(run: &Run) -> BTreeMap<(Option<u32>, u16), String> {
    let closed = sample::closed(&run.play(|_| {}));
    let words = |report: &Report| format!("{:#?}", Report { id: "".into(), ..report.clone() });
    closed.iter().map(|report| ((report.sequence, report.client.port), words(report))).collect()
}

fn healthy() -> Run {
    repeated(Run::of("healthy-client-is-pod/iptables-nft/default.kpt"))
}

#[test]
fn no_scenario_with_an_answer_is_reported_otherwise() {
    let mut tried = 0;
    for (name, mut run) in Run::all().filter(|(name, _)| !name.contains("legacy")) {
        if run.events().any(|event| event.packet == Packet::SynAck) {
            let plain = repeated(run);
            let short = compacted(&plain);
            if handshakes(&short) > 2 {
                assert!(reports(&short) == reports(&plain), "{name}");
                tried += 1;
            }
        }
    }
    assert!(tried >= 30, "only {tried} scenarios were compacted");
}

#[test]
fn a_recording_gives_back_every_event() {
    let (mut plain, mut encoder) = (healthy(), Encoder::default());
    encoder.begin(&plain.start, None);
    compacted(&plain).inputs.iter().for_each(|input| encoder.add(input));
    let text = String::from_utf8(encoder.bytes).unwrap();
    assert_eq!(text.matches(r#"{"template":{"#).count(), 1);
    let events = |input| match input {
        Input::Packet(event) => vec![event],
        Input::Handshake(handshake) => handshake.events().collect(),
        _ => Vec::new(),
    };
    let read: Vec<_> = sample::inputs(&text).1.into_iter().flat_map(events).collect();
    assert!(read.iter().eq(plain.events().map(|event| &*event)));
}

/// Puts `input` before the last handshake.
fn interrupted(mut run: Run, input: impl FnOnce(Moment) -> Input) -> Vec<Report> {
    let place = run.inputs.iter().rposition(|input| matches!(input, Input::Handshake(_))).unwrap();
    let Input::Handshake(last) = &run.inputs[place] else { unreachable!() };
    let input = input(last.started());
    run.inputs.insert(place, input);
    let mut closed: Vec<_> = sample::closed(&run.play(|_| {})).iter().map(|report| Report::clone(report)).collect();
    closed.sort_by_key(|report| report.time);
    closed
}

#[test]
fn a_loss_is_noted_on_the_attempt_that_it_may_have_hit() {
    let loss = Loss { events: 1, ..Loss::default() };
    let closed = interrupted(compacted(&healthy()), |at| Input::Lost { loss, from: at, to: at });
    assert!(closed[2].notes.is_empty() && !closed[usize::from(COPIES) - 1].notes.is_empty());
}

#[test]
fn a_fact_that_changes_ends_a_precedent() {
    let mut run = compacted(&healthy());
    run.inputs.retain(|input| !matches!(input, Input::Fact(fact) if matches!(fact.answer, Some(Answer::Services(_)))));
    let mut plain = healthy();
    let mut fact = plain.facts().find(|fact| matches!(fact.answer, Some(Answer::Services(_)))).unwrap().clone();
    fact.read_at = plain.events().next().unwrap().time;
    run.inputs.insert(0, Input::Fact(fact.clone()));
    let Some(Answer::Services(lookup)) = &mut fact.answer else { unreachable!() };
    std::sync::Arc::make_mut(lookup).matches.iter_mut().for_each(|port| port.name.name = "renamed".into());
    let closed = interrupted(run, |read_at| Input::Fact(model::facts::Fact { read_at, ..fact }));
    let name = |report: &Report| report.service.as_ref().unwrap().name.name.clone();
    assert!(name(&closed[2]) != "renamed" && name(&closed[usize::from(COPIES) - 1]) == "renamed");
}

#[test]
fn a_syn_that_comes_again_revises_its_handshake() {
    let mut run = Run::scenario("reply-lost");
    // A real client's drop is on another machine.
    run.inputs.retain(|input| !matches!(input, Input::Packet(event) if event.drop().is_some()));
    let short = compacted(&repeated(run));
    let closed = sample::closed(&short.play(|_| {}));
    assert!(handshakes(&short) >= usize::from(COPIES));
    let causes: Vec<_> = closed.iter().map(|report| report.cause.as_ref().map(|cause| cause.code)).collect();
    assert_eq!(causes, [Some(CauseCode::ReplyLost); COPIES as usize]);
}
