use std::sync::Arc;

use model::{
    net::Address,
    report::{Record, Report},
};
use recording::sample;
use serde_json::Value;
use smol_str::format_smolstr;

use super::Summary;
use crate::story::Look;

const LOOK: Look = Look { width: 100, has_colour: false };

fn of(records: impl IntoIterator<Item = Record>) -> Summary {
    let mut summary = Summary::default();
    records.into_iter().for_each(|record| summary.add(&record));
    summary
}

/// Thirty attempts to three endpoints, of which the last fails.
fn one_in_three(edit: impl Fn(&mut Report)) -> Summary {
    let reports = sample::reports();
    let healthy = reports.iter().find(|report| report.has_worked() && report.pod.is_some()).unwrap();
    let cause = reports.iter().find_map(|report| report.cause.clone());
    of((0..30u16).flat_map(|number| {
        let mut report = Report { id: format_smolstr!("run-{number}"), ..Report::clone(healthy) };
        report.dnat = report.dnat.map(|endpoint| Address { port: 8000 + number % 3, ..endpoint });
        report.reply_microseconds = Some(if number % 3 == 1 { 266_000 } else { 700 });
        // It is first reported as answered.
        let first = Record::Attempt(Arc::new(report.clone()));
        if number % 3 == 2 {
            (report.cause, report.reply_microseconds) = (cause.clone(), None);
        }
        edit(&mut report);
        let report = Arc::new(report);
        [first, Record::Attempt(report.clone()), Record::Closed(report)]
    }))
}

#[test]
fn the_totals_show_the_endpoint_that_fails_and_the_one_that_is_slow() {
    let lines = one_in_three(|_| {}).totals();
    assert_eq!(lines[0], "30 attempts, 10 with a fault");
    assert!(lines[1].contains("10 of 30 failed"), "{lines:#?}");
    assert!(lines[2].contains(":8002") && lines[2].contains("10 of 10 failed (") && !lines[2].contains("p50"));
    assert!(lines[3].contains(":8000") && lines[3].ends_with("p99 0.70 ms"), "{lines:#?}");
    assert!(lines[4].contains(":8001") && lines[4].ends_with("p99 266 ms"), "{lines:#?}");
}

#[test]
fn every_cause_has_its_story_in_each_form() {
    let (summary, mut json) = (of(sample::records()), Vec::new());
    summary.write_json(&mut json).unwrap();
    let json: Value = serde_json::from_slice(&json).unwrap();
    let (text, markdown, reports) = (summary.text(LOOK), summary.markdown(), sample::reports());
    for cause in reports.iter().filter_map(|report| report.cause.as_ref()) {
        assert!(text.contains(&format!("[{}", cause.code)) && markdown.contains(&format!("(`{}`", cause.code)));
        let mut causes = json["causes"].as_array().unwrap().iter();
        assert!(causes.any(|it| it["example"]["cause"]["code"] == cause.code.as_ref()));
    }
    assert_eq!(json["attempts"], reports.len());
    assert_eq!(json["failures"], reports.iter().filter(|report| report.cause.is_some()).count());
    assert!(text.contains("master1: kptrace 0.1.0, Linux "), "{text}");
}

#[test]
fn a_name_cannot_end_a_cell_or_reach_the_terminal() {
    let summary = one_in_three(|report| report.pod.iter_mut().for_each(|pod| pod.name.name = "a|b\n<i>\x1b[2J".into()));
    let markdown = summary.markdown();
    assert!(markdown.contains(r"a\|b\\n\<i\>") && !markdown.contains('\x1b') && !summary.text(LOOK).contains('\x1b'));
}
