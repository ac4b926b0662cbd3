//! One JSON value on one line, safe to show on a terminal.

use std::io::{self, Write};

use model::text;
use serde::Serialize;
use serde_json::ser::Formatter;

pub fn write_json(value: &impl Serialize, out: &mut dyn Write) -> io::Result<()> {
    let mut line = Vec::with_capacity(4096);
    append_json(value, &mut line)?;
    out.write_all(&line)
}

pub fn append_json(value: &impl Serialize, lines: &mut Vec<u8>) -> io::Result<()> {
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
