//! Reads what `nft list ruleset` prints, as text or as JSON.

mod expression;
mod json;
mod reader;
mod statement;
#[cfg(test)]
mod tests;
mod tokens;
mod value;

use std::borrow::Cow;

pub(crate) use self::statement::{distrust_translations, parse_rule};
use self::tokens::Cursor;
pub use self::tokens::{quote, word};
use crate::{
    ParseError, SetText, Table,
    rule::{Set, SetId},
};

/// The tables in `text`, and the text without them but with all of its lines.
pub(crate) fn read(text: &str) -> Result<(Vec<Table>, Cow<'_, str>), ParseError> {
    let Some((listing, rest)) = json::extract(text)? else { return reader::read(text) };
    let misread = |error: ParseError| ParseError::Json { line: 1, cause: format!("cannot be read: as text, {error}") };
    Ok((reader::read(&listing).map_err(misread)?.0, rest.into()))
}

pub(crate) fn parse_set(text: &SetText, id: &SetId) -> Set {
    let elements = value::elements(&mut Cursor::new(&text.elements), &id.key, id.data);
    Set { elements, is_dynamic: text.is_dynamic, has_timeouts: text.has_timeouts }
}
