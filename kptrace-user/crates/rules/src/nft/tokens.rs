//! Splits nft's language into words.

use std::borrow::Cow;

use crate::iptables::options::{end_of_quotes, unquote};

const PUNCTUATION: [char; 9] = ['{', '}', '(', ')', ',', ';', '&', '|', '^'];

/// Each word with its offset. A string keeps its quotes, and a `#` takes the rest of the text.
pub fn tokens(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let rest = text[at..].trim_start();
        let length = match rest.chars().next()? {
            '"' => end_of_string(rest),
            '#' => rest.len(),
            first if PUNCTUATION.contains(&first) => 1,
            _ => rest.find(|next: char| next.is_whitespace() || PUNCTUATION.contains(&next)).unwrap_or(rest.len()),
        };
        at = text.len() - rest.len() + length;
        Some((at - length, &rest[..length]))
    })
}

/// nft has no escapes, so a string of its own may end in a backslash. Those of [`quote`] have them.
fn end_of_string(text: &str) -> usize {
    end_of_quotes(text).or_else(|| Some(text[1..].find('"')? + 2)).unwrap_or(text.len())
}

pub fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace(['\n', '\r'], " "))
}

/// A name, in quotes only if it would otherwise be read as more than one word.
pub fn word(name: &str) -> Cow<'_, str> {
    let is_plain = |next: char| next.is_ascii_alphanumeric() || "_-./:@*".contains(next);
    if name.chars().all(is_plain) && !["", ".", ":"].contains(&name) { name.into() } else { quote(name).into() }
}

pub struct Cursor<'a> {
    text: &'a str,
    tokens: Vec<(usize, &'a str)>,
    pub position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, tokens: tokens(text).collect(), position: 0 }
    }

    /// Empty past the end.
    pub fn ahead(&self, count: usize) -> &'a str {
        self.tokens.get(self.position + count).map_or("", |(_, token)| token)
    }

    pub fn peek(&self) -> &'a str {
        self.ahead(0)
    }

    pub fn take(&mut self) -> &'a str {
        let token = self.peek();
        self.position += usize::from(!token.is_empty());
        token
    }

    pub fn take_unquoted(&mut self) -> Cow<'a, str> {
        unquote(self.take())
    }

    pub fn eat(&mut self, wanted: &str) -> bool {
        self.eat_any(&[wanted]).is_some()
    }

    pub fn eat_any(&mut self, wanted: &[&str]) -> Option<&'a str> {
        wanted.contains(&self.peek()).then(|| self.take())
    }

    /// Passes over any of these options, each with its value.
    pub fn skip_options(&mut self, names: &[&str]) {
        while self.eat_any(names).is_some() {
            self.take();
        }
    }

    /// Passes over a word and those that commas join to it.
    pub fn skip_list(&mut self) {
        while !self.take().is_empty() && self.eat(",") {}
    }

    /// Passes over a `{` and all up to its `}`, and returns the words inside.
    pub fn take_block(&mut self) -> Vec<&'a str> {
        let (mut depth, mut words) = (usize::from(self.eat("{")), Vec::new());
        while depth > 0 && !self.peek().is_empty() {
            depth = depth + usize::from(self.peek() == "{") - usize::from(self.peek() == "}");
            words.push(self.take());
        }
        words
    }

    /// The text from an earlier position up to this one.
    pub fn since(&self, position: usize) -> &'a str {
        let offset = |position: usize| self.tokens.get(position).map_or(self.text.len(), |(offset, _)| *offset);
        self.text[offset(position)..offset(self.position)].trim_end()
    }
}
