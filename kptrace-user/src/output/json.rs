//! One JSON object a line.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::Formatter;

use super::Stream;
use crate::{
    report::{Record, Report, Status},
    text,
};

pub const SCHEMA: u32 = 1;

#[derive(Serialize)]
struct Line<'a> {
    schema: u32,
    #[serde(flatten)]
    body: Body<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Body<'a> {
    Attempt(&'a Report),
    Status(&'a Status),
}

pub struct Json;

impl Stream for Json {
    fn write(&mut self, record: &Record, out: &mut dyn Write) -> io::Result<()> {
        let body = match record {
            Record::Attempt(report) => Body::Attempt(report),
            Record::Status(status) => Body::Status(status),
            Record::Closed(_) => return Ok(()),
        };
        write_line(&Line { schema: SCHEMA, body }, out)
    }
}

pub fn write_line(value: &impl Serialize, out: &mut dyn Write) -> io::Result<()> {
    let mut line = Vec::with_capacity(4096);
    append_line(value, &mut line)?;
    out.write_all(&line)
}

pub fn append_line(value: &impl Serialize, lines: &mut Vec<u8>) -> io::Result<()> {
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut *lines, Harmless))?;
    lines.push(b'\n');
    Ok(())
}

/// JSON allows some characters raw that a terminal would obey.
struct Harmless;

impl Formatter for Harmless {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        if fragment.bytes().all(|byte| byte < 0x7f) {
            return out.write_all(fragment.as_bytes());
        }
        fragment.chars().try_for_each(|character| match text::is_unprintable(character) {
            true => write!(out, "\\u{:04x}", character as u32),
            false => write!(out, "{character}"),
        })
    }
}
