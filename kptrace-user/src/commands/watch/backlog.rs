//! The questions that wait for a lookup, and how soon each may be answered again.

use std::{collections::HashMap, time::Duration};

use model::{
    facts::{Fact, Need, Query},
    time::Moment,
};

const MAX_WANTED: usize = 4096;
/// After each answer, its question rests this many times as long as it kept a processor busy. A flood of failures
/// must not keep a troubled node busy with reading its own rules.
const REST: u32 = 4;
const MIN_REST: Duration = Duration::from_millis(20);

/// The questions that wait, each once however often it was asked.
#[derive(Default)]
pub struct Backlog {
    /// The earliest and the latest moment after which an answer is wanted.
    wanted: HashMap<Query, (Moment, Moment)>,
    /// When each recent question was answered, and until when it rests.
    answered: HashMap<Query, (Moment, Moment)>,
}

impl Backlog {
    /// A question that comes just after its answer has crossed it on the way, and is not answered twice.
    pub fn add(&mut self, Need { query, not_before }: Need) {
        if self.answered.get(&query).is_some_and(|(read_at, rested)| *read_at >= not_before && *rested > host::now()) {
            return;
        }
        if self.wanted.len() >= MAX_WANTED && !self.wanted.contains_key(&query) {
            return;
        }
        let (first, last) = self.wanted.entry(query).or_insert((not_before, not_before));
        (*first, *last) = (not_before.min(*first), not_before.max(*last));
    }

    pub fn forget_answers(&mut self) {
        self.answered.clear();
    }

    /// The question that is due first, and when.
    pub fn next(&self) -> Option<(Query, Moment)> {
        let due = |query, first: &Moment| self.answered.get(query).map_or(*first, |(_, rested)| *first.max(rested));
        self.wanted
            .iter()
            .map(|(query, (first, _))| (query, due(query, first)))
            .min_by_key(|(_, due)| *due)
            .map(|(query, due)| (query.clone(), due))
    }

    /// Takes a question that is due. Returns the moment that its answer may not be older than.
    pub fn take(&mut self, query: &Query, now: Moment) -> Moment {
        let (_, last) = self.wanted.remove(query).unwrap_or_default();
        if last > now {
            self.wanted.insert(query.clone(), (last, last));
        }
        last.min(now)
    }

    pub fn rest(&mut self, fact: &Fact, cost: Duration) {
        let now = host::now();
        self.answered.retain(|_, (_, rested)| *rested > now);
        self.answered.insert(fact.query.clone(), (fact.read_at, now + (cost * REST).max(MIN_REST)));
    }
}
