//! Reads the elements of a set or a map, in nft's words.

use std::io;

use model::facts::rules::TableId;
use netlink_bindings::nftables::Request;
use rules::{
    SetText,
    nft::{quote, word},
    rule::{Data, SetId, Type},
};

use super::{ask, comment, expression::verdict, header, load};
use crate::netlink::{self, Attributes, Socket};

const NFTA_SET_FLAGS: u16 = 3;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_FLAGS: u16 = 3;
const NFTA_SET_ELEM_USERDATA: u16 = 6;
const NFTA_SET_ELEM_KEY_END: u16 = 10;
const NFTA_DATA_VALUE: u16 = 1;

/// `None` if there is no such set.
pub fn named(socket: &mut Socket, table: &TableId, id: &SetId) -> io::Result<Option<SetText>> {
    let Some(flags) = flags(socket, table, &id.name)? else { return Ok(None) };
    let (is_dynamic, has_timeouts) = (flags & libc::NFT_SET_EVAL != 0, flags & libc::NFT_SET_TIMEOUT != 0);
    // What packets have added by now says little of another moment, and there may be much of it.
    let elements = if is_dynamic { String::new() } else { elements(socket, table, id, flags)? };
    Ok(Some(SetText { elements, is_dynamic, has_timeouts }))
}

/// An anonymous set, in braces. `None` for one that has a name.
pub fn inline(socket: &mut Socket, table: &TableId, id: &SetId) -> io::Result<Option<String>> {
    if !id.name.starts_with("__") {
        return Ok(None);
    }
    let flags = flags(socket, table, &id.name)?.ok_or(io::ErrorKind::NotFound)?;
    Ok(Some(format!("{{ {} }}", elements(socket, table, id, flags)?)))
}

fn flags(socket: &mut Socket, table: &TableId, name: &str) -> io::Result<Option<i32>> {
    let mut request = Request::new().op_getset_do(&header(table.family));
    request.encode().push_table_bytes(table.name.as_bytes()).push_name_bytes(name.as_bytes());
    let found = ask(|| netlink::dump(socket, &request, |(_, set)| Attributes(set.get_buf()).be32(NFTA_SET_FLAGS)))?;
    Ok(found.map(|flags| flags.first().map_or(0, |flags| *flags as i32)))
}

struct Element {
    /// `None` for the one that catches all.
    key: Option<Vec<u8>>,
    /// The last key of its range.
    last: Option<Vec<u8>>,
    /// Whether it only marks the first key after a range.
    is_end: bool,
    /// Its comment and its data.
    tail: String,
}

fn elements(socket: &mut Socket, table: &TableId, id: &SetId, flags: i32) -> io::Result<String> {
    let mut request = Request::new().op_getsetelem_dump(&header(table.family));
    request.encode().push_table_bytes(table.name.as_bytes()).push_set_bytes(id.name.as_bytes());
    let mut elements = Vec::new();
    netlink::dump::<_, ()>(socket, &request, |(_, page)| {
        let listed = Attributes(page.get_buf()).nested(NFTA_SET_ELEM_LIST_ELEMENTS).items();
        elements.extend(listed.map(|attributes| element(attributes, id.data)));
        None
    })?;
    let has_intervals = flags & libc::NFT_SET_INTERVAL != 0;
    elements.sort_by(|one, other| (&one.key, !one.is_end).cmp(&(&other.key, !other.is_end)));
    let texts = elements.iter().enumerate().filter(|(_, element)| !element.is_end).map(|(index, element)| {
        let Some(key) = &element.key else { return format!("*{}", element.tail) };
        let last = match (&element.last, has_intervals && id.key.len() == 1) {
            (None, true) => before(elements.get(index + 1).and_then(|next| next.key.as_deref()), key.len()),
            (last, _) => last.as_ref().unwrap_or(key).clone(),
        };
        key_text(&id.key, key, &last, has_intervals).unwrap_or_else(|| vec!["?"; id.key.len()].join(" . "))
            + &element.tail
    });
    Ok(texts.collect::<Vec<_>>().join(", "))
}

fn element(attributes: Attributes, data: Option<Data>) -> Element {
    let value = |attribute| attributes.nested(attribute).bytes(NFTA_DATA_VALUE);
    let mut tail = attributes
        .bytes(NFTA_SET_ELEM_USERDATA)
        .and_then(comment)
        .map(|it| format!(" comment {}", quote(&it)))
        .unwrap_or_default();
    let data =
        data.map(|data| match (data, value(NFTA_SET_ELEM_DATA), verdict(attributes.nested(NFTA_SET_ELEM_DATA))) {
            (Data::Verdict, _, Some((verdict, Some(chain)))) => format!("{verdict} {}", word(&chain)),
            (Data::Verdict, _, Some((verdict, None))) => verdict.into(),
            (Data::Mark | Data::CtMark, Some(bytes), _) => load::value(Type::Mark, bytes, false),
            (Data::Nat(_), Some(bytes), _) => {
                let kinds: &[Type] = match bytes.len() {
                    4 => &[Type::Ipv4],
                    8 => &[Type::Ipv4, Type::Port],
                    16 => &[Type::Ipv6],
                    _ => &[Type::Ipv6, Type::Port],
                };
                key_text(kinds, bytes, bytes, false).unwrap_or("?".into())
            }
            _ => "?".into(),
        });
    tail.extend(data.map(|data| format!(" : {data}")));
    Element {
        key: value(NFTA_SET_ELEM_KEY).map(Into::into),
        last: value(NFTA_SET_ELEM_KEY_END).map(Into::into),
        is_end: attributes.be32(NFTA_SET_ELEM_FLAGS).is_some_and(|flags| flags & 1 == 1),
        tail,
    }
}

/// The key before `next`, or the last of all.
fn before(next: Option<&[u8]>, length: usize) -> Vec<u8> {
    let mut key = next.map_or(vec![0; length], Into::into);
    for byte in key.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != 0xff {
            break;
        }
    }
    key
}

/// Each part of a concatenation is padded to four bytes. `None` if the parts cannot be told apart.
fn key_text(kinds: &[Type], first: &[u8], last: &[u8], has_intervals: bool) -> Option<String> {
    let (mut at, mut parts) = (0, Vec::new());
    for kind in kinds {
        let length = if kinds.len() == 1 { first.len() } else { load::length(*kind)? };
        let (first, last) = (first.get(at..at + length)?, last.get(at..at + length)?);
        at += length.next_multiple_of(4);
        // A set of intervals is sorted by bytes, so its keys are in the network's order. Versions of nft differ
        // on that for the parts of a concatenation.
        let is_order_open = has_intervals && kinds.len() > 1 && load::is_in_machine_order(*kind);
        let value = |bytes| load::value(*kind, bytes, has_intervals);
        parts.push(match *kind {
            _ if is_order_open => "?".into(),
            _ if first == last => value(first),
            Type::DeviceName => value(&first[..first.iter().zip(last).take_while(|(one, other)| one == other).count()]),
            _ => format!("{}-{}", value(first), value(last)),
        });
    }
    (at >= first.len()).then(|| parts.join(" . "))
}
