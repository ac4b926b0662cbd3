use std::sync::Arc;

use model::report::{CauseCode, Fix, Loss, Record, Status};
use recording::sample;
use serde_json::{Value, json};

use super::*;
use crate::Stream;

fn events(mut stream: impl Stream, records: impl IntoIterator<Item = Record>) -> Vec<Value> {
    let mut out = Vec::new();
    records.into_iter().for_each(|record| stream.write(&record, &mut out).unwrap());
    String::from_utf8(out).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A success, a denial and a loss, without the diagnosis's wording, which is free to change.
fn examples() -> Vec<Record> {
    let reports = sample::reports();
    let mut denied = Report::clone(reports.iter().find(|report| report.outcome == Outcome::Dropped).unwrap());
    let cause = denied.cause.as_mut().unwrap();
    (cause.summary, cause.evidence, cause.fix) = ("Why.".into(), vec!["Evidence.".into()], Fix::default());
    denied.path.truncate(1);
    denied.notes.clear();
    let event = StatusEvent::Lost { lost: Loss { events: 7, ..Loss::default() } };
    let lost = Status { time: denied.time, node: denied.node.clone(), event };
    vec![Record::Closed(reports[0].clone()), Record::Closed(denied.into()), Record::Status(lost)]
}

fn pretty(events: Vec<Value>) -> String {
    format!("{:#}", Value::from(events)).replace(&format!("\"{VERSION}\""), "\"[version]\"")
}

#[test]
fn ecs_fields() {
    insta::assert_snapshot!(pretty(events(Ecs::default(), examples())));
}

#[test]
fn ocsf_fields() {
    insta::assert_snapshot!(pretty(events(Ocsf::default(), examples())));
}

#[test]
fn each_attempt_gives_one_event_and_nothing_else_does() {
    let ids: Vec<_> = sample::reports().iter().map(|report| json!(report.id)).collect();
    let found = |events: Vec<Value>, id| -> Vec<_> { events.iter().map(|event| json!(event.pointer(id))).collect() };
    assert_eq!(found(events(Ecs::default(), sample::records()), "/event/id"), ids);
    assert_eq!(found(events(Ocsf::default(), sample::records()), "/metadata/uid"), ids);
}

#[test]
fn only_a_firewall_denies_and_only_a_faultless_answer_succeeds() {
    let template = sample::reports().into_iter().find(|report| report.cause.is_some()).unwrap();
    for (outcome, code, expected) in [
        (Outcome::Answered, None, json!(["success", ["connection", "start", "allowed"], 400101, 1, 1])),
        (Outcome::Answered, Some(CauseCode::ReplyLost), json!(["failure", ["connection"], 400104, 2, 3])),
        (Outcome::Refused, Some(CauseCode::NoListener), json!(["failure", ["connection"], 400105, 2, 3])),
        (Outcome::Refused, Some(CauseCode::FirewallReject), json!(["failure", ["connection", "denied"], 400105, 2, 2])),
        (Outcome::Dropped, Some(CauseCode::NoRoute), json!(["failure", ["connection"], 400104, 2, 3])),
        (Outcome::Unknown, None, json!(["unknown", ["connection"], 400100, 0, 3])),
    ] {
        let cause = code.zip(template.cause.clone()).map(|(code, cause)| model::report::Cause { code, ..cause });
        let record = Record::Closed(Arc::new(Report { outcome, cause, ..Report::clone(&template) }));
        let (ecs, ocsf) =
            (&events(Ecs::default(), [record.clone()])[0]["event"], &events(Ocsf::default(), [record])[0]);
        let found = json!([ecs["outcome"], ecs["type"], ocsf["type_uid"], ocsf["status_id"], ocsf["action_id"]]);
        assert_eq!(found, expected, "{outcome:?} {code:?}");
    }
}
