//! Holds the answers to each question.

use std::cell::{Cell, RefCell};

use foldhash::HashMap;

use super::{Fact, Need, Query, history::History};
use crate::{net::Namespace, time::Moment};

/// Past this many questions the older half is forgotten.
const CAPACITY: usize = 16_384;

pub struct Store {
    pub(super) node: Namespace,
    pub(super) answers: HashMap<Query, Held>,
    /// For each question that nobody will answer, up to when that is known.
    lacking: HashMap<Query, Moment>,
    pub(super) renewals: RefCell<Vec<Need>>,
}

#[derive(Default)]
pub(super) struct Held {
    pub history: History,
    pub is_being_renewed: Cell<bool>,
}

impl Store {
    pub fn new(node: Namespace) -> Self {
        Self { node, answers: HashMap::default(), lacking: HashMap::default(), renewals: RefCell::default() }
    }

    /// Returns whether the answer has changed.
    pub fn insert(&mut self, fact: Fact) -> bool {
        if self.answers.len() >= CAPACITY {
            let mut times: Vec<_> = self.answers.values().map(|held| held.history.last_read_at()).collect();
            let median = *times.select_nth_unstable(CAPACITY / 2).1;
            self.answers.retain(|_, held| held.history.last_read_at() > median);
        }
        let held = self.answers.entry(fact.query).or_default();
        held.is_being_renewed.set(false);
        held.history.add(fact.answer, fact.read_at)
    }

    /// Takes the fact for unreadable, since nobody will look it up.
    pub fn give_up(&mut self, need: Need) {
        if self.lacking.len() >= CAPACITY {
            self.lacking.clear();
        }
        let until = self.lacking.entry(need.query).or_default();
        *until = need.not_before.max(*until);
    }

    /// Answers that are in use and past half their maximum age. Reading them again now keeps a
    /// steady stream of attempts from ever waiting.
    pub fn take_renewals(&mut self) -> Vec<Need> {
        self.renewals.take()
    }

    pub fn meets(&self, need: &Need) -> bool {
        let read_at = self.answers.get(&need.query).and_then(|held| held.history.last_read_at());
        read_at >= Some(need.not_before) || self.lacks(need)
    }

    pub(super) fn lacks(&self, need: &Need) -> bool {
        self.lacking.get(&need.query) >= Some(&need.not_before)
    }

    /// Forgets what the cluster said, when its source has changed.
    pub fn forget_cluster(&mut self) {
        self.answers.retain(|query, _| !query.topic.is_about_cluster());
    }
}
