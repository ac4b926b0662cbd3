use std::{
    collections::HashMap,
    io::{self, Read, Write},
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use engine::Engine;
use jiff::SignedDuration;
use model::{
    input::{Input, Start},
    report::{Outcome, Record, StatusEvent},
    time::Clock,
};
use proptest::prelude::*;
use serde_json::{Value, json};
use wire::recording::{FORMAT, encoder::Encoder};

use super::{
    sample::{self, NO_ARP, VERSION_1, closed, replay},
    spool::Spool,
    *,
};

fn inputs() -> (Start, Vec<Input>) {
    inputs_of(VERSION_1)
}

/// As if this release had made the recording.
fn inputs_of(recording: &str) -> (Start, Vec<Input>) {
    let (start, inputs) = sample::inputs(recording);
    (Start { questions: engine::QUESTIONS, ..start }, inputs)
}

fn encode(start: &Start, inputs: &[Input]) -> Vec<u8> {
    let mut encoder = Encoder::default();
    encoder.begin(start, None);
    inputs.iter().for_each(|input| encoder.add(input));
    encoder.end();
    encoder.bytes
}

fn live(start: &Start, inputs: &[Input]) -> Vec<Record> {
    let mut engine = Engine::new(start.clone());
    inputs.iter().for_each(|input| engine.feed(input.clone()));
    engine.finish();
    engine.records
}

fn require_same(found: &[Record], expected: &[Record]) {
    assert_eq!(format!("{found:?}"), format!("{expected:?}"));
}

fn warnings(records: &[Record]) -> Vec<&str> {
    let events =
        records.iter().filter_map(|record| if let Record::Status(it) = record { Some(&it.event) } else { None });
    events
        .filter_map(|it| if let StatusEvent::RecordingLost { reason, .. } = it { Some(&**reason) } else { None })
        .collect()
}

fn refusal(source: impl Read + Send + 'static) -> String {
    let mut replay = Replay::default();
    let error = replay.add("the file", source).err().unwrap_or_else(|| {
        replay.by_ref().for_each(drop);
        replay.into_result().unwrap_err()
    });
    format!("{error:#}")
}

/// If this fails, mend the reader and not the file: users have such files.
#[test]
fn version_1_replays_whole() {
    let records = sample::records();
    assert_eq!(warnings(&records), [""; 0]);
    let lines = closed(&records).into_iter().map(|report| {
        let (service, pod) = (report.service.as_ref().map(|it| &it.name.name), report.pod.as_ref().map(|it| &it.node));
        let (cause, rule) = (report.cause.as_ref().map(|it| it.code), report.rule.as_ref().map(ToString::to_string));
        let listener = report.listener.as_ref().map(|it| &it.process);
        let known =
            json!([<&str>::from(report.outcome), cause.map(|code| code.to_string()), rule, service, pod, listener]);
        format!("{} {} {} {known}\n", report.time, report.client, report.destination)
    });
    insta::assert_snapshot!(lines.collect::<String>());
}

/// Timers send a SYN again and give up on ARP, in whatever task they interrupt, and a kernel may run no
/// tracepoint's program in some tasks.
#[test]
fn tracepoints_skipped_in_a_timer_change_no_cause() {
    let causes = |records: &[Record]| -> Vec<_> {
        closed(records).iter().map(|it| it.cause.as_ref().map(|cause| (cause.code, cause.direction))).collect()
    };
    for (recording, milliseconds) in [(VERSION_1, 500), (NO_ARP, 500), (NO_ARP, 2500)] {
        let (start, whole) = sample::inputs(recording);
        let (mut rest, mut starts) = (whole.clone(), HashMap::new());
        rest.retain(|input| {
            let Input::Packet(seen) = input else { return true };
            let started = *starts.entry(seen.sequence).or_insert(seen.time);
            seen.place.is_in_hook() || seen.time.since(started) < Duration::from_millis(milliseconds)
        });
        assert!(rest.len() < whole.len());
        let [rest, whole] = [rest, whole].map(|inputs| causes(&replay(encode(&start, &inputs)).unwrap()));
        assert_eq!(rest, whole, "from {milliseconds} ms");
    }
}

#[test]
fn a_copy_saved_on_windows_replays_the_same() {
    let text = format!("\u{feff}{}\r\n", VERSION_1.replace('\n', "\r\n"));
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for copy in [text.into_bytes(), utf16, VERSION_1.trim_end().into()] {
        require_same(&replay(copy).unwrap(), &sample::records());
    }
}

#[test]
fn a_cut_anywhere_warns_and_blames_nothing_new() {
    let (whole, header) = (sample::reports(), VERSION_1.find('\n').unwrap());
    let mut most = 0;
    for cut in (header..VERSION_1.len() - 2).step_by(VERSION_1.len() / 97) {
        let records = replay(&VERSION_1.as_bytes()[..cut]).unwrap();
        assert!(matches!(warnings(&records)[..], [only] if only.contains("cut short")), "at {cut}");
        for report in closed(&records) {
            let truth = whole.iter().find(|truth| truth.id == report.id).unwrap();
            assert!([truth.outcome, Outcome::Unknown].contains(&report.outcome), "at {cut}: {report:?}");
            let [code, true_code] = [&report, truth].map(|it| it.cause.as_ref().map(|cause| cause.code));
            assert!(code.is_none() || code == true_code, "at {cut}: {code:?} for {true_code:?}");
        }
        most = closed(&records).len();
    }
    assert_eq!(most, whole.len());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..model::testing::seeded() })]

    #[test]
    fn inputs_in_disorder_still_close_each_attempt_once(
        moves in prop::collection::vec((any::<prop::sample::Index>(), any::<prop::sample::Index>(), any::<bool>()), 1..60),
    ) {
        let (start, mut inputs) = inputs();
        for (from, to, is_lost) in moves {
            let input = inputs.remove(from.index(inputs.len()));
            if !is_lost {
                inputs.insert(to.index(inputs.len()), input);
            }
        }
        let mut open = std::collections::BTreeSet::new();
        for record in live(&start, &inputs) {
            match record {
                Record::Repeats(_) => unreachable!("only a flight recording has them"),
                Record::Attempt(report) => _ = open.insert(report.id.clone()),
                Record::Closed(report) => prop_assert!(open.remove(&report.id), "{} closed unreported", report.id),
                Record::Status(_) => {}
            }
        }
        prop_assert!(open.is_empty(), "{:?} never closed", open);
    }
}

#[test]
fn a_fact_of_an_unknown_shape_is_unanswered() {
    let change = |line: &str| {
        let mut line: Value = serde_json::from_str(line).unwrap();
        if line["fact"]["query"]["owner"].is_number() {
            line["fact"]["answer"] = json!({"owner": ["a", "new", "shape"]});
        }
        format!("{line}\n{}\n", json!({"fact": {"query": {"weather": 1}, "read_at": 1, "answer": "fine"}}))
    };
    let (body, end) = VERSION_1.trim_end().rsplit_once('\n').unwrap();
    let records = replay(body.lines().map(change).collect::<String>() + end).unwrap();
    assert!(matches!(warnings(&records)[..], [only] if only.contains("cannot read")));
    let (reports, whole) = (closed(&records), sample::reports());
    assert!(reports.iter().map(|report| report.outcome).eq(whole.iter().map(|report| report.outcome)));
    assert!(whole.iter().any(|it| it.listener.is_some()) && reports.iter().all(|it| it.listener.is_none()));
}

/// The attempt is reported as soon as it would be with that fact unreadable, and not when its wait is over.
#[test]
fn a_fact_that_an_old_recording_lacks_is_not_waited_for() {
    let recording = &sample::SCENARIOS["no-listener/iptables-nft/watch.kpt"];
    let is_sockets = |line: &&str| line.starts_with(r#"{"fact":{"query":{"listeners""#);
    let lines: Vec<&str> = recording.lines().filter(|line| !is_sockets(line)).collect();
    let stop = lines.iter().position(|line| line.starts_with(r#"{"stop""#)).unwrap();
    let marked = [&lines[..stop], &[r#"{"api-back":{}}"#], &lines[stop..]].concat().join("\n");
    let records = replay(marked).unwrap();
    let attempt = records.iter().position(|record| matches!(record, Record::Attempt(_))).unwrap();
    let mark =
        records.iter().position(|it| matches!(it, Record::Status(it) if matches!(it.event, StatusEvent::ApiBack)));
    assert!(Some(attempt) < mark);
    assert!(
        closed(&records)[0].cause.as_ref().unwrap().evidence.concat().contains("could not read the listening sockets")
    );
}

#[test]
fn what_is_no_recording_is_refused_with_the_reason() {
    let header = VERSION_1.split_inclusive('\n').next().unwrap();
    for (text, reason) in [
        (String::new(), "it is empty"),
        ("hello\n".into(), "it is not a recording"),
        ("{\"schema\":1,\"type\":\"status\"}\n".into(), "it holds JSON reports"),
        (header[..60].into(), "its first line is cut short"),
        (format!("{{\"format\":\"{FORMAT}\",\"version\":2,\"start\":7}}\n"), "use a newer kptrace"),
        (format!("{header}{{\"tick\":true}}\n{{\"end\":{{}}}}\n"), "line 2 is damaged"),
        (format!("{header}{{\"seen\":{{\"ns\":1}}}}\n"), "it has no `place`"),
        (VERSION_1.repeat(2), "comes after the end"),
    ] {
        let said = refusal(io::Cursor::new(text));
        assert!(said.contains(reason) && said.contains("the file"), "{said}");
    }
    assert!(refusal(io::repeat(b'x')).contains("line 1 is longer than 1 MiB"));
    assert!(refusal(header.as_bytes().chain(io::repeat(b'x'))).contains("line 2 is longer than 64 MiB"));
}

#[test]
fn idle_ticks_are_left_out_and_change_nothing() {
    let (start, mut inputs) = inputs();
    inputs.retain(|input| !matches!(input, Input::Stop));
    let busy = encode(&start, &inputs).len();
    inputs.extend((60..86_400).map(|second| Input::Tick(start.clock.moment + Duration::from_secs(second))));
    inputs.push(Input::ApiLost("gone".into()));
    let bytes = encode(&start, &inputs);
    assert!(bytes.len() - busy < 16 << 10, "a quiet day takes {} bytes", bytes.len() - busy);
    require_same(&replay(bytes).unwrap(), &live(&start, &inputs));
}

#[test]
fn a_step_of_the_clock_changes_dates_and_nothing_else() {
    for step in [SignedDuration::from_hours(24), SignedDuration::from_hours(-24)] {
        let ((start, mut inputs), steady) = (sample::inputs(VERSION_1), sample::reports());
        // In the middle of the second attempt's way through the node.
        let [first, second] = [0, 1].map(|index| steady[index].client);
        let is_second = |input: &Input| matches!(input, Input::Packet(seen) if seen.tuple.source == second);
        let at = inputs.iter().position(is_second).unwrap() + 1;
        inputs.insert(at, Input::Clock(Clock { wall: start.clock.wall + step, ..start.clock }));
        let today = Start { questions: engine::QUESTIONS, ..start.clone() };
        require_same(&replay(encode(&today, &inputs)).unwrap(), &live(&today, &inputs));
        let stepped = closed(&replay(encode(&start, &inputs)).unwrap());
        assert_eq!(stepped.len(), steady.len());
        for (stepped, steady) in stepped.iter().zip(steady) {
            assert!(stepped.tells_same_story(&steady) && stepped.reply_microseconds == steady.reply_microseconds);
            assert_eq!(
                steady.time.duration_until(stepped.time),
                if steady.client == first { SignedDuration::ZERO } else { step }
            );
        }
    }
}

/// Takes nothing while the test holds its lock.
struct SlowDisk(Arc<Mutex<Vec<u8>>>);

impl Write for SlowDisk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_slow_disk_leaves_a_gap_that_is_counted_and_blames_nobody() {
    let ((start, inputs), disk) = (inputs(), Arc::new(Mutex::new(Vec::new())));
    let stall = disk.lock().unwrap();
    let mut recorder =
        Recorder::new(Spool::new(Path::new("slow"), SlowDisk(disk.clone())).unwrap(), VERSION_1.len() / 2);
    recorder.begin(&start, None);
    assert_eq!(inputs.iter().filter_map(|input| recorder.record(input)).count(), 1);
    drop(stall);
    let Err(StatusEvent::RecordingLost { observations: Some(missing), .. }) = recorder.finish() else { panic!() };

    let text = String::from_utf8(disk.lock().unwrap().clone()).unwrap();
    let count = |text: &str, kind| text.matches(&format!("\n{{\"{kind}\"")).count() as u64;
    let [events, hits] = ["seen", "hit"].map(|kind| count(VERSION_1, kind) - count(&text, kind));
    assert!(events > 0 && missing == events + hits);
    let records = replay(text).unwrap();
    let Some(Record::Status(end)) = records.last() else { panic!("no end") };
    assert!(matches!(end.event, StatusEvent::End { lost, .. } if lost.events == events));
    for (report, truth) in closed(&records).iter().zip(sample::reports()) {
        assert!([truth.outcome, Outcome::Unknown].contains(&report.outcome), "{report:?}");
    }
}

#[test]
fn recordings_merge_by_time() {
    let (start, inputs) = inputs();
    let clock = Clock { wall: start.clock.wall + SignedDuration::from_millis(1), ..start.clock };
    let mut merged = Replay::default();
    let later = encode(&Start { node: "later".into(), clock, questions: 0, ..start.clone() }, &inputs);
    merged.add("later", io::Cursor::new(later)).unwrap();
    merged.add("earlier", VERSION_1.as_bytes()).unwrap();
    assert!(merged.add("again", VERSION_1.as_bytes()).unwrap_err().to_string().contains("the same recording"));
    let node = |record| if let Record::Attempt(report) = record { Some(report.node.clone()) } else { None };
    let nodes: Vec<_> = merged.filter_map(node).collect();
    assert!(nodes.len() >= 4 && nodes.chunks(2).all(|pair| pair == [&*start.node, "later"]), "{nodes:?}");
}

proptest! {
    #![proptest_config(model::testing::seeded())]

    #[test]
    fn damage_gives_an_end_and_never_a_panic(
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..4), 1..40),
        number in prop::sample::select(vec!["0", "1", "65535", "4294967295", "18446744073709551615"]),
    ) {
        let mut replay = Replay::default();
        replay.add("damaged", io::Cursor::new(sample::damaged(VERSION_1, &edits, number))).unwrap();
        let has_ended = matches!(replay.last(), Some(Record::Status(it)) if matches!(it.event, StatusEvent::End { .. }));
        prop_assert!(has_ended);
    }
}
