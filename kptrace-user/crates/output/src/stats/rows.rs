//! Sums of groups: by Service, by endpoint and by cause.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use model::{
    culprit::Culprit,
    histogram::Histogram,
    net::Address,
    report::{Pod, Report},
};

use super::{Fate, Fault, Group, Key, Target};

#[derive(Clone)]
pub struct Row {
    pub subject: Subject,
    /// The indices of the groups that it sums. An attempt sums none.
    pub groups: Vec<usize>,
    pub tally: Tally,
    /// The latest attempt of its commonest failure, or else its latest.
    pub example: Arc<Report>,
}

/// What a row is about, by which the selection follows it as the order changes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Service(Target),
    Endpoint(Target, Option<Address>),
    Cause(Fault),
    Attempt(u64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub answered: u64,
    pub failed: u64,
    pub unknown: u64,
}

pub fn services(groups: &[Group]) -> Vec<Row> {
    sum(groups, |key| Some(Subject::Service(key.target.clone())))
}

pub fn endpoints(groups: &[Group], service: &Row) -> Vec<Row> {
    sum(groups, |key| service.subject.covers(key).then(|| Subject::Endpoint(key.target.clone(), key.endpoint)))
}

/// The commonest first.
pub fn causes(groups: &[Group]) -> Vec<Row> {
    sum(groups, |key| key.fault.clone().map(Subject::Cause))
}

/// A row for each subject, with the most failures first.
fn sum(groups: &[Group], subject_of: impl Fn(&Key) -> Option<Subject>) -> Vec<Row> {
    let mut members = BTreeMap::<Subject, Vec<usize>>::new();
    for (index, group) in groups.iter().enumerate().filter(|(_, group)| group.attempts > 0) {
        if let Some(subject) = subject_of(&group.key) {
            members.entry(subject).or_default().push(index);
        }
    }
    let row = |(subject, indices): (Subject, Vec<usize>)| {
        let members = || indices.iter().map(|index| &groups[*index]);
        let worst =
            members().max_by_key(|group| (group.key.fault.as_ref().map(|_| group.attempts), group.latest.time))?;
        let is_better = |group: &&Group| group.key.has_failed_on_entry && group.key.fault == worst.key.fault;
        let worst =
            members().filter(is_better).max_by_key(|group| (group.attempts, group.latest.time)).unwrap_or(worst);
        Some(Row { subject, tally: Tally::of(members()), example: worst.latest.clone(), groups: indices })
    };
    let mut rows: Vec<_> = members.into_iter().filter_map(row).collect();
    rows.sort_by_key(|row| Reverse(row.tally.failed));
    rows
}

impl Row {
    pub fn members<'a>(&'a self, groups: &'a [Group]) -> impl Iterator<Item = &'a Group> {
        self.groups.iter().map(|index| &groups[*index])
    }

    /// That of its example.
    pub fn fault<'a>(&'a self, groups: &'a [Group]) -> Option<&'a Fault> {
        self.members(groups).find(|group| Arc::ptr_eq(&group.latest, &self.example))?.key.fault.as_ref()
    }

    /// Only a cluster's trace has culprits.
    pub fn culprit<'a>(&'a self, groups: &'a [Group]) -> Option<&'a Culprit> {
        self.example.cause.as_ref()?.culprit.as_ref().and(self.fault(groups)).map(|fault| &fault.culprit)
    }

    pub fn times(&self, groups: &[Group]) -> Histogram {
        let mut times = Histogram::default();
        self.members(groups).for_each(|group| times.merge(&group.times));
        times
    }

    /// The pod of an endpoint's row.
    pub fn pod(&self) -> Option<&Pod> {
        self.example.pod.as_ref().filter(|_| matches!(self.subject, Subject::Endpoint(_, Some(_))))
    }

    /// "a, b and 3 more".
    pub fn targets(&self, groups: &[Group]) -> String {
        model::text::list(self.members(groups).map(|group| &group.key.target).collect::<BTreeSet<_>>())
    }
}

impl Subject {
    pub fn covers(&self, key: &Key) -> bool {
        match self {
            Self::Service(target) => key.target == *target,
            Self::Endpoint(target, endpoint) => key.target == *target && key.endpoint == *endpoint,
            Self::Cause(fault) => key.fault.as_ref() == Some(fault),
            Self::Attempt(_) => false,
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Service(target) => target.to_string(),
            Self::Endpoint(_, Some(address)) => address.to_string(),
            Self::Endpoint(_, None) => "(not translated)".into(),
            Self::Cause(fault) => fault.code.to_string(),
            Self::Attempt(number) => format!("attempt {number}"),
        }
    }
}

impl Tally {
    pub fn of<'a>(groups: impl IntoIterator<Item = &'a Group>) -> Self {
        let mut tally = Self::default();
        for group in groups {
            let count = match group.key.fate {
                Fate::Answered => &mut tally.answered,
                Fate::Failed => &mut tally.failed,
                Fate::Unknown => &mut tally.unknown,
            };
            *count = count.saturating_add(group.attempts);
        }
        tally
    }

    pub fn total(self) -> u64 {
        self.answered.saturating_add(self.failed).saturating_add(self.unknown)
    }
}
