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
/// A question that is asked without a pause rests a little longer each time, up to this. One reading then serves
/// many failures, and the first ones are still explained at once.
const STEADY_REST: Duration = Duration::from_millis(120);

/// The questions that wait, each once however often it was asked.
#[derive(Default)]
pub struct Backlog {
    /// The earliest and the latest moment after which an answer is wanted.
    wanted: HashMap<Query, (Moment, Moment)>,
    answered: HashMap<Query, Answered>,
}

struct Answered {
    read_at: Moment,
    rests_until: Moment,
    /// Since when the question has been asked without a pause.
    asked_since: Moment,
}

impl Backlog {
    /// A question that comes just after its answer has crossed it on the way, and is not answered twice.
    pub fn add(&mut self, Need { query, not_before }: Need) {
        if self.answered.get(&query).is_some_and(|it| it.read_at >= not_before && it.rests_until > host::now()) {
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
        let due = |query, first: &Moment| self.answered.get(query).map_or(*first, |it| it.rests_until.max(*first));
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
        self.answered.retain(|_, it| it.rests_until + MIN_REST > now);
        let asked_since = self.answered.get(&fact.query).map_or(now, |it| it.asked_since);
        let rest = (now.since(asked_since) / 8).clamp(MIN_REST, STEADY_REST).max(cost * REST);
        self.answered
            .insert(fact.query.clone(), Answered { read_at: fact.read_at, rests_until: now + rest, asked_since });
    }
}
