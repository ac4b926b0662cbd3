//! Reads values, and the elements of sets and maps.

use super::tokens::Cursor;
use crate::{
    iptables::options::{network, unquote},
    rule::{Action, Choice, Data, Element, Nat, Pattern, Type},
};

/// One value, prefix or range, or flags that `|` joins.
pub fn pattern(cursor: &mut Cursor, kind: Type) -> Pattern {
    if kind.is_flags() {
        return flags(cursor, kind, &["|"]).map_or(Pattern::Unknown, Into::into);
    }
    let token = cursor.take();
    if kind.is_device() {
        return device(token);
    }
    // People write a range with spaces, and nft does not.
    let text = if cursor.eat("-") { format!("{token}-{}", cursor.take()).into() } else { unquote(token) };
    let range = || {
        let (first, last) = text.split_once('-')?;
        Some(Pattern::Range(kind.number(first)?, kind.number(last)?))
    };
    let prefix = || match (kind, text.split_once('/')?) {
        (Type::Ipv4 | Type::Ipv6, _) => network(&text).map(Into::into),
        (Type::Mark, (first, length)) => {
            let free = u128::from(u32::MAX) >> length.parse::<u8>().ok().filter(|length| *length <= 32)?;
            kind.number(first).map(|first| Pattern::Range(first & !free, first | free))
        }
        _ => None,
    };
    kind.number(&text).map(Into::into).or_else(range).or_else(prefix).unwrap_or(Pattern::Unknown)
}

/// A `*` at the end stands for any text, unless it is escaped.
fn device(token: &str) -> Pattern {
    match unquote(token) {
        name if name.starts_with('$') => Pattern::Unknown,
        name if name.ends_with('*') && !token.ends_with("\\*\"") => Pattern::NameStart(name[..name.len() - 1].into()),
        name => Pattern::Name(name.into()),
    }
}

/// The bits of names that any of `joints` join.
pub fn flags(cursor: &mut Cursor, kind: Type, joints: &[&str]) -> Option<u128> {
    let is_bracketed = cursor.eat("(");
    let mut bits = kind.number(cursor.take());
    while cursor.eat_any(if is_bracketed { &["|", ","] } else { joints }).is_some() {
        bits = kind.number(cursor.take()).zip(bits).map(|(one, others)| one | others);
    }
    bits.filter(|_| !is_bracketed || cursor.eat(")"))
}

/// Up to a `}` or the end. An element that is not understood may match anything, and do anything.
pub fn elements(cursor: &mut Cursor, key: &[Type], data: Option<Data>) -> Vec<Element> {
    let mut elements = Vec::new();
    while !["}", ""].contains(&cursor.peek()) {
        let mut element = element(cursor, key, data);
        while ![",", "}", ""].contains(&cursor.peek()) {
            cursor.take();
            (element.key, element.action) = (key.iter().map(|_| Pattern::Unknown).collect(), Action::Unknown);
        }
        cursor.eat(",");
        elements.push(element);
    }
    elements.sort_by_key(|element| element.key.is_empty());
    elements
}

fn element(cursor: &mut Cursor, types: &[Type], data: Option<Data>) -> Element {
    let (start, mut key, mut comment) = (cursor.position, Vec::new(), None);
    if !cursor.eat("*") {
        for (index, kind) in types.iter().enumerate() {
            let is_there = (index == 0 || cursor.eat(".")) && ![",", "}"].contains(&cursor.peek());
            key.push(if is_there { pattern(cursor, *kind) } else { Pattern::Unknown });
        }
    }
    let (key_text, mut action) = (cursor.since(start).into(), data.map_or(Action::None, |_| Action::Unknown));
    while let Some(word) = cursor.eat_any(&["comment", "timeout", "expires", "counter", ":"]) {
        match (word, data) {
            ("comment", _) => comment = Some(cursor.take_unquoted().into()),
            ("counter", _) => cursor.skip_options(&["packets", "bytes"]),
            (":", Some(data)) => action = action_of(cursor, data).unwrap_or(Action::Unknown),
            // A map may be used as a set of its keys.
            (":", None) => {
                while ![",", "}", ""].contains(&cursor.peek()) {
                    cursor.take();
                }
            }
            _ => _ = cursor.take(),
        }
    }
    Element { key: key.into(), key_text, action, comment }
}

fn action_of(cursor: &mut Cursor, data: Data) -> Option<Action> {
    Some(match data {
        Data::Verdict => verdict(cursor)?,
        Data::Mark => Action::SetMark(Type::Mark.number(cursor.take())?.into()),
        Data::CtMark => Action::SetCtMark(Type::Mark.number(cursor.take())?.into()),
        Data::Nat(nat) => {
            let ip = Choice::parse(cursor.take());
            Action::Nat(Nat { ip, port: if cursor.eat(".") { Choice::parse(cursor.take()) } else { nat.port }, ..nat })
        }
    })
}

pub fn verdict(cursor: &mut Cursor) -> Option<Action> {
    Some(match cursor.eat_any(&["accept", "drop", "return", "continue", "jump", "goto"])? {
        "accept" => Action::Accept,
        "drop" => Action::Drop,
        "return" => Action::Return,
        "continue" => Action::None,
        // A chain that is written in place has no name to report its rules by.
        _ if cursor.peek() == "{" => (cursor.take_block(), Action::Unknown).1,
        "jump" => Action::Jump(cursor.take_unquoted().into()),
        _ => Action::Goto(cursor.take_unquoted().into()),
    })
}
