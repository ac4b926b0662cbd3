//! The rows of each pane: a snapshot, summed and filtered as the user has asked.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    sync::Arc,
};

use model::{culprit::Culprit, net::Address, report::Report};

use super::{
    stats::{Fate, Fault, Group, Key, Snapshot, Target},
    view::{Mode, Pane, View},
};

pub struct Scene {
    lists: [List; 4],
    /// The attempt whose story is told.
    pub told: Option<Arc<Report>>,
}

#[derive(Default)]
pub struct List {
    pub rows: Vec<Row>,
    pub selected: usize,
}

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

impl Scene {
    pub fn new(snapshot: &Snapshot, view: &View) -> Self {
        let (groups, filter) = (&snapshot.groups, Filter::new(&view.filter));
        let matching: Vec<_> = snapshot.attempts.iter().filter(|attempt| filter.admits(&attempt.report)).collect();
        let matched: BTreeSet<_> = matching.iter().map(|attempt| attempt.group).collect();
        // A row's counts stay whole under a filter, since "1 of 3 failed" would otherwise read "all failed".
        let is_wanted = |row: &Row| {
            (row.tally.failed > 0 || !view.is_failures_only)
                && row.groups.iter().any(|index| matched.contains(index) || filter.admits(&groups[*index].latest))
        };
        let list = |pane, mut rows: Vec<Row>| {
            rows.retain(is_wanted);
            List::new(rows, view.cursor(pane))
        };
        let services = list(Pane::Services, sum(groups, |key| Some(Subject::Service(key.target.clone()))));
        let endpoint = |key: &Key| {
            let is_selected = services.row().is_some_and(|row| row.subject.covers(key));
            is_selected.then(|| Subject::Endpoint(key.target.clone(), key.endpoint))
        };
        let endpoints = list(Pane::Endpoints, sum(groups, endpoint));
        let causes = list(Pane::Causes, causes(groups));

        let mut attempts: Vec<_> = matching
            .into_iter()
            .filter(|attempt| attempt.report.cause.is_some() || !view.is_failures_only)
            .filter(|attempt| view.scope.as_ref().is_none_or(|scope| scope.covers(&groups[attempt.group].key)))
            .map(|attempt| Row {
                subject: Subject::Attempt(attempt.number),
                groups: Vec::new(),
                tally: Tally::default(),
                example: attempt.report.clone(),
            })
            .collect();
        // The selected attempt stays while it is read, though the stats may have forgotten it.
        if let Some(cursor) = view.cursor(Pane::Attempts)
            && let Err(index) = attempts.binary_search_by(|row| cursor.subject.cmp(&row.subject))
            && !snapshot.attempts.iter().any(|attempt| cursor.subject == Subject::Attempt(attempt.number))
        {
            attempts.insert(index, cursor.clone());
        }
        let lists = [services, endpoints, causes, List::new(attempts, view.cursor(Pane::Attempts))];
        let told = match &view.mode {
            Mode::Story(report) => {
                let revised = snapshot.attempts.iter().find(|attempt| attempt.report.id == report.id);
                Some(revised.map_or(report, |attempt| &attempt.report).clone())
            }
            _ => lists[view.focus as usize].row().map(|row| row.example.clone()),
        };
        Self { lists, told }
    }

    pub fn list(&self, pane: Pane) -> &List {
        &self.lists[pane as usize]
    }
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

impl List {
    fn new(rows: Vec<Row>, cursor: Option<&Row>) -> Self {
        let selected = cursor.and_then(|cursor| rows.iter().position(|row| row.subject == cursor.subject));
        Self { rows, selected: selected.unwrap_or(0) }
    }

    pub fn row(&self) -> Option<&Row> {
        self.rows.get(self.selected)
    }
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

    /// "a, b and 3 more".
    pub fn targets(&self, groups: &[Group]) -> String {
        model::text::list(self.members(groups).map(|group| &group.key.target).collect::<BTreeSet<_>>())
    }
}

impl Subject {
    fn covers(&self, key: &Key) -> bool {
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
            *match group.key.fate {
                Fate::Answered => &mut tally.answered,
                Fate::Failed => &mut tally.failed,
                Fate::Unknown => &mut tally.unknown,
            } += group.attempts;
        }
        tally
    }

    pub fn total(self) -> u64 {
        self.answered + self.failed + self.unknown
    }
}

/// Words that an attempt must all have, in any case, or lack if they start with `!`.
struct Filter(Vec<(String, bool)>);

impl Filter {
    fn new(text: &str) -> Self {
        let word = |word: &str| (word.trim_start_matches('!').to_ascii_lowercase(), !word.starts_with('!'));
        Self(text.split_whitespace().map(word).filter(|(word, _)| !word.is_empty()).collect())
    }

    fn admits(&self, report: &Report) -> bool {
        if self.0.is_empty() {
            return true;
        }
        let mut text = format!("{} {} {} {}", report.route(), report.headline(), report.client, report.destination);
        let mut add = |part: Option<&dyn std::fmt::Display>| _ = part.map(|part| write!(text, " {part}"));
        add(report.service.as_ref().map(|service| service as _));
        add(report.dnat.as_ref().map(|endpoint| endpoint as _));
        add(report.pod.as_ref().map(|pod| pod as _));
        add(report.listener.as_ref().map(|listener| listener as _));
        add(report.cause.as_ref().map(|cause| &cause.code as _));
        add(report.rule.as_ref().map(|rule| rule as _));
        text.make_ascii_lowercase();
        self.0.iter().all(|(word, is_wanted)| text.contains(word) == *is_wanted)
    }
}
