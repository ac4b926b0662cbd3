//! The answers that one question has had, each with the interval for which it is known to have held.

use std::time::Duration;

use super::Answer;
use crate::time::Moment;

/// Enough for an attempt that is judged some seconds later, while its Service changes twice a second.
const MAX_VERSIONS: usize = 8;

/// Oldest first.
#[derive(Default)]
pub struct History(Vec<Version>);

pub struct Version {
    /// `None` if it could not be read.
    pub answer: Option<Answer>,
    /// Its first reading, or the earlier moment at which its source says that it changed.
    since: Moment,
    /// Its last reading.
    pub until: Moment,
}

/// The version by which to judge what happened at some moment.
pub struct Choice<'a> {
    pub version: &'a Version,
    /// Whether the answer is known to have changed after that moment, so that this one may not have held then.
    pub has_changed_since: bool,
}

impl History {
    /// Returns whether it replaces another answer.
    pub fn add(&mut self, answer: Option<Answer>, read_at: Moment) -> bool {
        match self.0.last_mut() {
            Some(last) if read_at < last.until => {}
            Some(last) if last.answer == answer => last.until = read_at,
            _ => {
                if self.0.len() == MAX_VERSIONS {
                    self.0.remove(0);
                }
                let since = answer.as_ref().and_then(Answer::changed_at).unwrap_or(read_at).min(read_at);
                self.0.push(Version { answer, since, until: read_at });
                return self.0.len() > 1;
            }
        }
        false
    }

    pub fn last_answer(&self) -> Option<&Answer> {
        self.0.last()?.answer.as_ref()
    }

    pub fn last_read_at(&self) -> Option<Moment> {
        self.0.last().map(|version| version.until)
    }

    /// The version that held at `moment`. Between two readings that differ it is the later one, unless
    /// its source dates the change after `moment`. With no reading since, it is one up to `max_age` old.
    pub fn at(&self, moment: Moment, max_age: Duration) -> Option<Choice<'_>> {
        let (before, after) = self.0.split_at(self.0.partition_point(|version| version.until < moment));
        let Some(next) = after.iter().find(|version| version.answer.is_some()).or(after.first()) else {
            let version = before.last().filter(|version| moment.since(version.until) <= max_age)?;
            return Some(Choice { version, has_changed_since: false });
        };
        let has_changed_since = next.since > moment && next.answer.as_ref().and_then(Answer::changed_at).is_some();
        let earlier = before.last().filter(|it| has_changed_since && it.answer.is_some() && is_recent(it, moment));
        Some(Choice { version: earlier.unwrap_or(next), has_changed_since })
    }
}

/// An older answer may have been replaced several times before `moment`.
fn is_recent(version: &Version, moment: Moment) -> bool {
    moment.since(version.until) <= Duration::from_secs(1)
}
