//! One JSON value on one line: written so that a terminal obeys none of it, and read so that what a
//! later release has added is passed over.

use std::io::{self, Write};

use model::text;
use serde::{
    Serialize,
    de::{DeserializeOwned, Error as _},
};
use serde_json::{Error, Map, Value, json, ser::Formatter};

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
