//! What a later release adds is passed over, and damage is still named.

use model::{
    event::{Conntrack, Packet},
    input::Input,
    report::{Certainty, Outcome},
    said::Said,
    time::Moment,
};
use serde_json::{Value, json};

use super::{
    cluster,
    lines::{Lines, Next},
    reader::Reader,
};
use crate::protocol::Message;

const NODE: &str = include_str!("../../../../../tests/recordings/version-1.kpt");
const CLUSTER: &str = include_str!("../../../../../tests/recordings/cluster-1.kpt");

/// `change` gives the lines that stand for each but the header.
fn edited(recording: &str, mut change: impl FnMut(Value) -> Vec<Value>) -> Lines {
    let (header, rest) = recording.split_once('\n').unwrap();
    let lines = rest.lines().flat_map(|line| change(serde_json::from_str(line).unwrap()));
    let text = format!("{header}\n") + &lines.map(|line| format!("{line}\n")).collect::<String>();
    Lines::open(std::io::Cursor::new(text)).unwrap()
}

/// With the number of lines that were not understood.
fn inputs(change: impl FnMut(Value) -> Vec<Value>) -> (Vec<Input>, usize) {
    let (mut reader, mut inputs) = (Reader::open(edited(NODE, change)).unwrap().0, Vec::new());
    loop {
        match reader.read().unwrap() {
            Next::Line(input) => inputs.push(input),
            Next::End => return (inputs, reader.unknown_lines()),
            Next::Cut => panic!("it was taken for cut"),
        }
    }
}

fn whole() -> Vec<Input> {
    inputs(|line| vec![line]).0
}

#[test]
fn unknown_kinds_of_line_and_fields_change_no_input() {
    let (read, unknown) = inputs(|mut line| {
        line.as_object_mut()
            .unwrap()
            .values_mut()
            .filter(|body| body.is_object())
            .for_each(|body| body["ttl"] = 3.into());
        line["checksum"] = 7.into();
        vec![
            json!({"weather": {"sky": "blue"}}),
            json!({"fact": {"query": {"moon": 1}, "read_at": 1, "answer": 2}}),
            line,
        ]
    });
    assert_eq!(format!("{read:?}"), format!("{:?}", whole()));
    assert_eq!(unknown, 2 * (NODE.lines().count() - 1));
}

#[test]
fn events_with_an_unknown_value_count_as_lost_and_the_others_stay_whole() {
    let (read, _) = inputs(|mut line| {
        if line["seen"]["packet"] == "syn-ack" {
            line["seen"]["packet"] = "sctp-init".into();
        }
        vec![line]
    });
    assert_eq!(read.len(), whole().len());
    for (read, whole) in read.iter().zip(whole()) {
        match whole {
            Input::Packet(event) if event.packet == Packet::SynAck => {
                assert!(matches!(read, Input::Lost { loss, from, .. } if loss.events == 1 && *from == event.time));
            }
            whole => assert_eq!(format!("{read:?}"), format!("{whole:?}")),
        }
    }
}

#[test]
fn an_unknown_conntrack_state_says_nothing_of_the_entry() {
    let (read, _) = inputs(|mut line| {
        line.pointer_mut("/seen/conntrack").into_iter().for_each(|state| *state = "offloaded".into());
        vec![line]
    });
    let states: Vec<_> =
        read.iter().filter_map(|it| if let Input::Packet(it) = it { Some(it.conntrack) } else { None }).collect();
    assert!(!states.is_empty() && states.iter().all(|state| *state == Conntrack::Opaque));
}

fn failed_attempt() -> Value {
    let messages = CLUSTER.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["said"].take());
    messages.into_iter().find(|said| said["attempt"]["cause"]["code"] == "firewall-drop").unwrap()
}

#[test]
fn an_attempt_survives_an_unknown_value_anywhere() {
    let places = "outcome handled_by service/source cause/code cause/certainty cause/direction cause/hook \
                  rule/rule/backend rule/rule/family path/0/scope path/0/at path/0/packet path/0/verdict";
    for place in places.split(' ') {
        let mut message = failed_attempt();
        let (parent, field) =
            place.rsplit_once('/').map_or((String::new(), place), |(it, field)| (format!("/{it}"), field));
        message.pointer_mut(&format!("/attempt{parent}")).unwrap()[field] = "later".into();
        let message = Message::parse(message.to_string().as_bytes()).unwrap().unwrap();
        let Some(Said::Attempt { report, .. }) = message.tell(&"node".into(), Moment(0)) else { panic!("{place}") };
        let cause = report.cause.as_ref().unwrap();
        assert_eq!(cause.code.as_ref(), if place == "cause/code" { "later" } else { "firewall-drop" });
        assert_eq!(cause.certainty == Certainty::Inferred, place == "cause/certainty");
        assert_eq!(report.outcome == Outcome::Unknown, place == "outcome");
        assert_eq!(report.rule.is_none(), place.starts_with("rule"));
        assert_eq!(report.path.is_empty(), place.starts_with("path"));
    }
}

#[test]
fn unknown_messages_are_passed_over_and_damaged_ones_are_not() {
    let parse = |message: Value| Message::parse(message.to_string().as_bytes()).map(|it| it.is_some()).ok();
    assert_eq!(parse(json!({"weather": 1})), Some(false));
    assert_eq!(parse(json!({"status": {"time": "2026-01-01T00:00:00Z", "node": "a", "event": "later"}})), Some(false));
    assert_eq!(parse(json!({"stopped": {"why": 1}, "sequence": 2})), Some(true));
    assert_eq!(parse(json!({"closed": {"id": 5}})), None);
}

#[test]
fn a_clusters_recording_keeps_its_messages_among_unknown_lines() {
    let lines =
        edited(CLUSTER, |line| vec![json!({"index": 1}), json!({"at": line["at"], "said": {"weather": 1}}), line]);
    let (mut reader, mut messages) = (cluster::Reader::open(lines).unwrap(), 0);
    while let Next::Line(line) = reader.read().unwrap() {
        messages += usize::from(line.said.is_some());
    }
    assert_eq!(messages, CLUSTER.matches(r#""said":"#).count());
    assert_eq!(reader.unknown_lines, 2 * (CLUSTER.lines().count() - 1));
}
