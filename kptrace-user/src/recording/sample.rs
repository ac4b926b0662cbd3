//! The stored recording, as real data for unit tests.

use std::sync::Arc;

use super::Replay;
use crate::report::{Record, Report};

/// Made in the lab with format version 1. It stands for users' files, so it is never made again.
pub const VERSION_1: &str = include_str!("../../../tests/recordings/version-1.kpt");

pub fn records() -> Vec<Record> {
    replay(VERSION_1).unwrap()
}

pub fn reports() -> Vec<Arc<Report>> {
    closed(&records())
}

pub fn replay(bytes: impl Into<Vec<u8>>) -> anyhow::Result<Vec<Record>> {
    let mut replay = Replay::default();
    replay.add("the file", std::io::Cursor::new(bytes.into()))?;
    let records = replay.by_ref().collect();
    replay.into_result().map(|()| records)
}

pub fn closed(records: &[Record]) -> Vec<Arc<Report>> {
    let report = |record: &Record| if let Record::Closed(report) = record { Some(report.clone()) } else { None };
    records.iter().filter_map(report).collect()
}
