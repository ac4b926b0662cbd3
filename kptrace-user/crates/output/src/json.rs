//! One JSON object a line.

use std::io::{self, Write};

use model::report::{Record, Report};
use wire::{
    Frozen,
    json::{self, write_record},
};

use super::{Stream, community_id};

pub fn write_attempt(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    write_record(&json::Record::Attempt { report: &json::Report::from(report), ids: community_id::of(report) }, out)
}

pub(crate) struct Json;

impl Stream for Json {
    fn write(&mut self, record: &Record, out: &mut dyn Write) -> io::Result<()> {
        match record {
            Record::Attempt(report) => write_attempt(report, out),
            Record::Status(status) => write_record(&json::Record::Status(&json::Status::from_model(status)), out),
            Record::Closed(_) | Record::Repeats(_) => Ok(()),
        }
    }
}
