//! An agent's reports reach its client whole.

use model::report::Report;
use wire::{json, protocol::Packed};

use crate::sample;

fn travel(report: &Report, is_whole: bool) -> Report {
    let text = serde_json::to_string(&Packed::new(report, false, is_whole)).unwrap();
    serde_json::from_str::<Packed>(&text).unwrap().unpack(&report.node).unwrap()
}

#[test]
fn a_whole_report_arrives_unchanged() {
    for report in sample::reports() {
        assert_eq!(format!("{:?}", travel(&report, true)), format!("{report:?}"));
    }
}

#[test]
fn a_slim_report_gives_the_same_json() {
    for report in sample::reports() {
        let slim = travel(&report, false);
        assert_eq!(
            serde_json::to_value(json::Report::from(&slim)).unwrap(),
            serde_json::to_value(json::Report::from(&*report)).unwrap()
        );
        assert!(slim.path.iter().all(|step| step.headers.is_empty()));
    }
}
