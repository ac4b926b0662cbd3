//! A long `fact` line as what differs from the last reading of that fact.
//!
//! A line is cut into parts after each `}`, so that a list of sockets or rules changes by a few parts, whatever its type.

use std::collections::HashMap;

use model::facts::Query;
use serde::{Deserialize, Serialize};

use super::MAX_LINE;

/// A shorter line is always written whole.
const LONG: usize = 512;
/// What a writer holds before it forgets them all. A reader is told nothing of that, and so allows for more.
const MAX_HELD: usize = 16 << 20;
const MAX_HELD_BY_READER: usize = 4 * MAX_LINE;

#[derive(Serialize, Deserialize)]
pub struct Changes {
    /// The slot that holds the line before, and from now on this one.
    slot: u8,
    parts: Vec<Part>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Part {
    /// The index of the first that is kept, and how many.
    Kept(usize, usize),
    New(String),
}

#[derive(Default)]
pub struct Writer(HashMap<Query, (u8, Option<String>)>);

impl Writer {
    /// `None` if the line is to be written as it is. A fact that is read only once always is.
    pub fn changes(&mut self, query: &Query, line: &str) -> Option<Changes> {
        if line.len() < LONG {
            return None;
        }
        let held: usize = self.0.values().flat_map(|(_, line)| line).map(String::len).sum();
        if held > MAX_HELD || self.0.len() > u8::MAX.into() {
            self.0.clear();
        }
        let free = self.0.len() as u8;
        let Some((slot, last)) = self.0.get_mut(query) else {
            self.0.insert(query.clone(), (free, None));
            return None;
        };
        let last = last.replace(line.into()).unwrap_or_default();
        Some(Changes { slot: *slot, parts: difference(&parts(&last), line) })
    }
}

fn parts(line: &str) -> Vec<&str> {
    line.split_inclusive('}').collect()
}

fn difference(old: &[&str], new: &str) -> Vec<Part> {
    let places: foldhash::HashMap<&str, usize> = old.iter().copied().zip(0..).collect();
    let mut changes = Vec::new();
    for part in parts(new) {
        match (changes.last_mut(), places.get(part)) {
            (Some(Part::Kept(first, count)), _) if old.get(*first + *count) == Some(&part) => *count += 1,
            (_, Some(index)) => changes.push(Part::Kept(*index, 1)),
            (Some(Part::New(text)), None) => text.push_str(part),
            (_, None) => changes.push(Part::New(part.into())),
        }
    }
    changes
}

#[derive(Default)]
pub struct Reader(HashMap<u8, String>);

impl Reader {
    /// `None` if the changes do not fit the line before.
    pub fn line(&mut self, Changes { slot, parts: changes }: Changes) -> Option<String> {
        let (last, mut line) = (self.0.remove(&slot).unwrap_or_default(), String::new());
        let old = parts(&last);
        for change in changes {
            match change {
                Part::Kept(first, count) => line.extend(old.get(first..)?.get(..count)?.iter().copied()),
                Part::New(text) => line += &text,
            }
            if line.len() > MAX_LINE {
                return None;
            }
        }
        self.0.insert(slot, line.clone());
        (self.0.values().map(String::len).sum::<usize>() <= MAX_HELD_BY_READER).then_some(line)
    }
}

#[cfg(test)]
mod tests {
    use model::{
        facts::Topic,
        net::{Namespace, Protocol},
    };
    use proptest::prelude::*;

    use super::*;

    fn query(port: u16) -> Query {
        Query { namespace: Namespace(1), protocol: Protocol::Tcp, topic: Topic::Established(port) }
    }

    fn list(items: impl IntoIterator<Item = u16>) -> String {
        items.into_iter().map(|item| format!(r#"{{"address":{{"port":{item}}},"queue":0}},"#)).collect()
    }

    #[test]
    fn a_list_that_gains_and_loses_an_item_takes_a_few_bytes() {
        let mut writer = Writer::default();
        (0..2).for_each(|_| _ = writer.changes(&query(1), &list(0..2000)));
        let changes = writer.changes(&query(1), &list((1..900).chain([5000]).chain(900..2000))).unwrap();
        assert!(serde_json::to_string(&changes).unwrap().len() < 120);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20, ..model::testing::seeded() })]

        #[test]
        fn every_line_comes_back(lines in prop::collection::vec((0u16..300, prop::collection::vec(0u16..30, 10..30)), 900)) {
            let (mut writer, mut reader) = (Writer::default(), Reader::default());
            for (port, items) in lines {
                let line = list(items);
                if let Some(changes) = writer.changes(&query(port), &line) {
                    prop_assert_eq!(reader.line(changes), Some(line));
                }
            }
        }
    }
}
