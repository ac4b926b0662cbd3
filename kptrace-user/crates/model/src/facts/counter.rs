//! What a rule's own packet counter says of a drop.

use super::rules::ChainId;
use crate::time::Moment;

/// A rule by its position, which legacy rules have too.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RulePlace {
    pub chain: ChainId,
    /// Counted from 1. `None` for the policy.
    pub position: Option<usize>,
}

/// The readings of one counter, during all of which the same rule stood in its place.
#[derive(Clone, Debug, PartialEq)]
pub struct Counter {
    pub since: Moment,
    pub until: Moment,
    /// Each time from one reading to a later one in which it rose, oldest first.
    pub rises: Vec<(Moment, Moment)>,
    /// Whether the rule has no counter, so that the readings show only that it stood there.
    pub is_absent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Count {
    Rose,
    StayedTheSame,
    /// The rule was in its place, and has no counter.
    Uncounted,
    /// It was not read both before and after, as when the rule is new or has just moved.
    NotCovered,
}

impl Counter {
    pub fn between(&self, from: Moment, to: Moment) -> Count {
        if from < self.since || self.until < to {
            return Count::NotCovered;
        }
        if self.is_absent {
            return Count::Uncounted;
        }
        let has_risen = self.rises.iter().any(|&(start, end)| start <= to && from <= end);
        if has_risen { Count::Rose } else { Count::StayedTheSame }
    }
}
