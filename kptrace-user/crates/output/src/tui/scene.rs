//! The rows of each pane: a snapshot, summed and filtered as the user has asked.

use std::{collections::BTreeSet, fmt::Write, sync::Arc};

use model::report::Report;

use super::view::{Mode, Pane, View};
use crate::stats::{Row, Snapshot, Subject, Tally, causes, endpoints, services};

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
        let services = list(Pane::Services, services(groups));
        let endpoints = list(Pane::Endpoints, services.row().map_or(Vec::new(), |row| endpoints(groups, row)));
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

impl List {
    fn new(rows: Vec<Row>, cursor: Option<&Row>) -> Self {
        let selected = cursor.and_then(|cursor| rows.iter().position(|row| row.subject == cursor.subject));
        Self { rows, selected: selected.unwrap_or(0) }
    }

    pub fn row(&self) -> Option<&Row> {
        self.rows.get(self.selected)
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
