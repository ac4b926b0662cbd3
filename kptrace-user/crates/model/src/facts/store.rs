//! Holds the latest answer to each question, and notes the questions that are still open.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use foldhash::HashMap;

use super::{Answer, Fact, Query, hook_query::Fate};
use crate::time::Moment;

/// Past this many answers the older half is forgotten.
const CAPACITY: usize = 16_384;

#[derive(Default)]
pub struct Store {
    /// For each question that will never be answered, up to when that is known.
    lacking: HashMap<Query, Moment>,
    answers: HashMap<Query, Held>,
    renewals: RefCell<Vec<Need>>,
}

struct Held {
    read_at: Moment,
    answer: Option<Answer>,
    is_being_renewed: Cell<bool>,
}

impl Store {
    pub fn give_up(&mut self, need: Need) {
        if self.lacking.len() >= CAPACITY {
            self.lacking.clear();
        }
        let until = self.lacking.entry(need.query).or_default();
        *until = need.not_before.max(*until);
    }

    pub fn insert(&mut self, fact: Fact) {
        if self.answers.len() >= CAPACITY {
            let mut times: Vec<Moment> = self.answers.values().map(|held| held.read_at).collect();
            let median = *times.select_nth_unstable(CAPACITY / 2).1;
            self.answers.retain(|_, held| held.read_at > median);
        }
        self.answers.insert(
            fact.query,
            Held { read_at: fact.read_at, answer: fact.answer, is_being_renewed: Cell::new(false) },
        );
    }

    /// Answers that are in use and past half their maximum age. Reading them again now keeps a
    /// steady stream of attempts from ever waiting.
    pub fn take_renewals(&mut self) -> Vec<Need> {
        self.renewals.take()
    }

    pub fn meets(&self, need: &Need) -> bool {
        self.answers.get(&need.query).is_some_and(|held| held.read_at >= need.not_before)
            || self.lacking.get(&need.query) >= Some(&need.not_before)
    }

    /// Forgets what the cluster said, when its source has changed.
    pub fn forget_cluster(&mut self) {
        self.answers.retain(|query, _| !query.is_about_cluster());
    }
}

impl Query {
    pub fn is_about_cluster(&self) -> bool {
        matches!(self, Self::Services(_) | Self::PortUses(_) | Self::SelectedPods(_) | Self::Pod(_))
    }

    pub fn is_about_rules(&self) -> bool {
        use Query::*;
        matches!(
            self,
            Chain(_)
                | Rule(_)
                | RuleText(_)
                | Proxy(_)
                | ProxyTargets(_)
                | InputRules(_)
                | Backends(_)
                | Evaluation(_)
                | Hazards(_)
        )
    }

    pub fn is_about_translation(&self) -> bool {
        matches!(self, Self::Evaluation(hook_query) if hook_query.fate == Fate::Passed)
    }

    fn never_changes(&self) -> bool {
        matches!(self, Self::Function(_) | Self::Iptables(_) | Self::Owner(_))
    }
}

/// A question that must be answered at or after some moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Need {
    pub query: Query,
    pub not_before: Moment,
}

/// The facts as one diagnosis may use them.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    store: &'a Store,
    needs: &'a RefCell<Vec<Need>>,
    /// When the thing to explain happened.
    event: Moment,
    is_strict: bool,
}

impl<'a> Facts<'a> {
    /// Accepts answers that were within their maximum age at the time of `event`.
    pub fn new(store: &'a Store, needs: &'a RefCell<Vec<Need>>, event: Moment) -> Self {
        Self { store, needs, event, is_strict: false }
    }

    /// The same, about something that happened at another moment.
    pub fn at(self, event: Moment) -> Self {
        Self { event, ..self }
    }

    /// Accepts only answers read after the event.
    pub fn fresh(self) -> Self {
        Self { is_strict: true, ..self }
    }

    /// Accepts only answers read at least `delay` after the event.
    pub fn after(self, delay: Duration) -> Self {
        Self { event: self.event + delay, ..self.fresh() }
    }

    /// Whether a question asked so far has had no answer.
    pub fn is_waiting(&self) -> bool {
        !self.needs.borrow().is_empty()
    }

    pub(super) fn ask(&self, query: Query) -> Option<&'a Answer> {
        let not_before =
            if self.is_strict && !query.never_changes() { self.event } else { self.event - query.max_age() };
        match self.store.answers.get(&query) {
            Some(held) if held.read_at >= not_before => {
                if self.event.since(held.read_at) > query.max_age() / 2 && !held.is_being_renewed.replace(true) {
                    self.store.renewals.borrow_mut().push(Need { query, not_before: self.event });
                }
                held.answer.as_ref()
            }
            _ if self.store.lacking.get(&query) >= Some(&not_before) => None,
            _ => {
                let (need, mut needs) = (Need { query, not_before }, self.needs.borrow_mut());
                if !needs.contains(&need) {
                    needs.push(need);
                }
                None
            }
        }
    }
}
