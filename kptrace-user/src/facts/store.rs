//! Holds the latest answer to each question, and notes the questions that are still open.

use std::{cell::RefCell, time::Duration};

use foldhash::HashMap;

use super::{Answer, Fact, Query};
use crate::time::Moment;

/// Past this many answers the older half is forgotten.
const CAPACITY: usize = 16_384;

#[derive(Default)]
pub struct Store(HashMap<Query, (Moment, Option<Answer>)>);

impl Store {
    pub fn insert(&mut self, fact: Fact) {
        if self.0.len() >= CAPACITY {
            let mut times: Vec<Moment> = self.0.values().map(|(read_at, _)| *read_at).collect();
            let median = *times.select_nth_unstable(CAPACITY / 2).1;
            self.0.retain(|_, (read_at, _)| *read_at > median);
        }
        self.0.insert(fact.query, (fact.read_at, fact.answer));
    }

    pub fn meets(&self, need: &Need) -> bool {
        self.0.get(&need.query).is_some_and(|(read_at, _)| *read_at >= need.not_before)
    }

    /// Forgets what the cluster said, when its source has changed.
    pub fn forget_cluster(&mut self) {
        self.0.retain(|query, _| !query.is_about_cluster());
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
    /// Accepts answers that were within their shelf life at the time of `event`.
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
            if self.is_strict && !query.never_changes() { self.event } else { self.event - query.shelf_life() };
        match self.store.0.get(&query) {
            Some((read_at, answer)) if *read_at >= not_before => answer.as_ref(),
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
