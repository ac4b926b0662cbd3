//! One JSON value on one line: written so that a terminal obeys none of it, and read so that what a
//! later release has added is passed over.

use std::io::{self, Write};

use model::text;
use serde::{
    Serialize,
    de::{DeserializeOwned, Error as _},
};
use serde_json::{Error, Map, Value, json};

pub fn write_json(value: &impl Serialize, out: &mut dyn Write) -> io::Result<()> {
    let mut line = Vec::with_capacity(8000);
    append_json(value, &mut line)?;
    out.write_all(&line)
}

pub fn append_json(value: &impl Serialize, lines: &mut Vec<u8>) -> io::Result<()> {
    let start = lines.len();
    serde_json::to_writer(&mut *lines, value)?;
    // JSON allows some characters raw that a terminal would obey. They can only be in its strings.
    if lines[start..].iter().fold(0, |highest, byte| highest.max(*byte)) >= 0x7f {
        for character in String::from_utf8_lossy(&lines.split_off(start)).chars() {
            match text::is_unprintable(character) {
                true => write!(lines, "\\u{:04x}", character as u32)?,
                false => write!(lines, "{character}")?,
            }
        }
    }
    lines.push(b'\n');
    Ok(())
}

/// An object whose key says what kind of thing it holds.
pub enum Keyed<T> {
    Known(T),
    /// No key names a kind that this release knows.
    UnknownKind,
    /// The kind is known, but `body` is damaged or holds a value that this release does not know.
    Unreadable {
        kind: String,
        body: Value,
        error: Error,
    },
}

pub fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T, Error> {
    serde_json::from_str(str::from_utf8(line).map_err(Error::custom)?)
}

/// Fails only if the line is no JSON object.
pub fn parse_keyed<T: DeserializeOwned>(line: &[u8]) -> Result<Keyed<T>, Error> {
    parse(line).map(Keyed::Known).or_else(|_| parse(line).map(keyed))
}

pub fn keyed<T: DeserializeOwned>(object: Map<String, Value>) -> Keyed<T> {
    for (kind, body) in object {
        match T::deserialize(json!({ &kind: &body })) {
            Ok(known) => return Keyed::Known(known),
            Err(error) if error.to_string().starts_with(&format!("{UNKNOWN_VARIANT} `{kind}`")) => {}
            Err(error) => return Keyed::Unreadable { kind, body, error },
        }
    }
    Keyed::UnknownKind
}

/// How serde's error for an enum's value starts. Nothing else tells that error from the others.
const UNKNOWN_VARIANT: &str = "unknown variant";

pub fn is_unknown_value(error: &Error) -> bool {
    error.to_string().starts_with(UNKNOWN_VARIANT)
}
