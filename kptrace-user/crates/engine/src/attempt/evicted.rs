//! The little that is kept of attempts that were closed to make room, so that a SYN sent again continues its attempt.

use std::{
    collections::VecDeque,
    hash::BuildHasher,
    mem::{Discriminant, discriminant},
};

use foldhash::{HashMap, quality::FixedState};
use model::{
    net::Tuple,
    report::{CauseCode, Outcome, Report},
    time::Moment,
};

use super::AttemptId;

/// Five seconds at over 11,000 attempts a second, and just under the load at which a hash table doubles.
const MAX_EVICTED: usize = 57_000;

#[derive(Clone, Copy, Debug)]
pub struct Evicted {
    pub id: AttemptId,
    pub started: Moment,
    pub last_syn: Moment,
    pub syns: u32,
    pub answered_at: Option<Moment>,
    pub result: Reported,
    /// When it would have closed.
    pub expires: Moment,
}

/// The outcome and the cause's code with which an attempt was closed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reported {
    pub outcome: Outcome,
    pub cause: Option<Discriminant<CauseCode>>,
}

impl Reported {
    pub fn of(report: &Report) -> Self {
        Self { outcome: report.outcome, cause: report.cause.as_ref().map(|cause| discriminant(&cause.code)) }
    }
}

#[derive(Default)]
pub struct EvictedAttempts {
    by_syn: HashMap<u64, Evicted>,
    /// Oldest first. An entry counts only if its attempt still has this expiry.
    queue: VecDeque<(u64, Moment)>,
}

impl EvictedAttempts {
    /// Returns how many attempts had to be forgotten before their time.
    pub fn insert(&mut self, sequence: u32, tuple: Tuple, evicted: Evicted, now: Moment) -> u64 {
        let mut forgotten = 0;
        while let Some(&(key, expires)) = self.queue.front().filter(|it| it.1 <= now || self.queue.len() == MAX_EVICTED)
        {
            self.queue.pop_front();
            if self.by_syn.get(&key).is_some_and(|held| held.expires == expires) {
                self.by_syn.remove(&key);
                forgotten += u64::from(expires > now);
            }
        }
        self.by_syn.insert(key(sequence, tuple), evicted);
        self.queue.push_back((key(sequence, tuple), evicted.expires));
        forgotten
    }

    pub fn has(&self, sequence: u32, tuple: Tuple) -> bool {
        self.by_syn.contains_key(&key(sequence, tuple))
    }

    pub fn take(&mut self, sequence: u32, tuple: Tuple, now: Moment) -> Option<Evicted> {
        self.by_syn.remove(&key(sequence, tuple)).filter(|evicted| now < evicted.expires)
    }
}

/// A fifth of the size of the SYN's identity. The seed is fixed so that a replay decides alike.
fn key(sequence: u32, tuple: Tuple) -> u64 {
    FixedState::default().hash_one((sequence, tuple))
}
