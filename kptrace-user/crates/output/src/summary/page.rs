//! The summary for people: as text, and as Markdown for a ticket.

use std::{collections::BTreeMap, sync::Arc};

use anstyle::Style;
use jiff::Unit;
use model::{
    report::{Loss, Report},
    text::{self, printable},
};
use textwrap::core::display_width;

use super::{Summary, cause_codes, faults, first_and_last, name};
use crate::{
    markdown::{self, escape},
    stats::{self, Group, Row, Tally},
    story::{Look, date},
};

/// Its text is not yet safe for a terminal or for Markdown.
struct Page {
    facts: Vec<(&'static str, String)>,
    tables: Vec<Table>,
    /// Each with its title.
    stories: Vec<(String, Arc<Report>)>,
}

struct Table {
    title: &'static str,
    /// The headings come first.
    rows: Vec<Vec<String>>,
    /// The columns that hold numbers.
    numbers: std::ops::Range<usize>,
}

impl Summary {
    pub fn text(&self, look: Look) -> String {
        let Page { facts, tables, stories } = self.page();
        let mut words: String =
            facts.iter().map(|(label, fact)| crate::story::hanging(&format!("{label:10}"), fact, look.width)).collect();
        tables.iter().for_each(|table| words += &format!("\n{}", table.text(look)));
        for (title, report) in stories {
            let (title, headline) = (look.paint(Style::new().bold(), &title), look.headline(&report));
            words += &format!("\n{title}\n{headline}\n\n{}", look.story(&report));
        }
        words
    }

    pub fn markdown(&self) -> String {
        let Page { facts, tables, stories } = self.page();
        let facts: String = facts.iter().map(|(label, fact)| format!("- **{label}:** {}\n", escape(fact))).collect();
        let mut words = format!("# kptrace summary\n\n{facts}");
        tables.iter().for_each(|table| words += &format!("\n## {}\n\n{}", table.title, table.markdown()));
        for (title, report) in stories {
            words += &format!("\n## {}\n\n{}", escape(&title), markdown::document(&report, 3));
        }
        words
    }

    fn page(&self) -> Page {
        let groups = self.stats.by_culprit();
        let faults = faults(&groups);
        let tables = [services_table(&groups), causes_table(&faults, &groups)];
        let story = |(row, _): &(Row, bool)| {
            let (fault, attempts) = (row.fault(&groups)?, text::count(row.tally.failed as usize, "attempt"));
            Some((format!("{} on {}: {attempts}", fault.code, fault.culprit), row.example.clone()))
        };
        let slowest = self.slowest.clone().map(|report| ("The slowest attempt".into(), report));
        Page {
            facts: self.facts(Tally::of(&groups)),
            tables: tables.into_iter().filter(|table| table.rows.len() > 1).collect(),
            stories: faults.iter().filter(|(_, has_story)| *has_story).filter_map(story).chain(slowest).collect(),
        }
    }

    fn facts(&self, tally: Tally) -> Vec<(&'static str, String)> {
        let tracing = &self.stats.tracing;
        let mut facts = Vec::from_iter(self.span().map(|(first, last)| {
            let length = first.duration_until(last).round(Unit::Second).unwrap_or_default();
            ("Time", format!("{} to {} ({length:#})", date(first), date(last)))
        }));
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for (node, setup) in &tracing.setups {
            let mode = setup.proxy_mode.as_ref().map(|mode| format!(", {mode}")).unwrap_or_default();
            let versions =
                format!("kptrace {}, Linux {}{mode}; it saw {}", setup.version, setup.kernel, setup.evidence());
            alike.entry(versions).or_default().push(node);
        }
        facts
            .extend(alike.into_iter().map(|(versions, nodes)| ("Nodes", format!("{}: {versions}", text::list(nodes)))));
        facts.extend(tracing.setup.iter().map(|it| ("Watched", format!("{} to {}", it.traffic(), it.selection))));
        facts.extend((!self.narrowing.words.is_empty()).then(|| ("Only", self.narrowing.words.join("; "))));
        let others = [(tally.unknown, "of unknown fate"), (self.slow, "slow")].into_iter().filter(|it| it.0 > 0);
        let others: String = others.map(|(count, what)| format!(", {count} {what}")).collect();
        facts.push(("Attempts", format!("{}, of which {} failed{others}", tally.total(), tally.failed)));
        facts.extend((tracing.lost != Loss::default()).then(|| ("Lost", tracing.lost.to_string())));
        facts.extend(self.warnings.iter().map(|warning| ("Warning", warning.clone())));
        facts
    }
}

fn services_table(groups: &[Group]) -> Table {
    let cells = |row: &Row, label: String| {
        let times = row.times(groups);
        let times = [50, 90, 99, 100].map(|percent| times.percentile(percent).map(text::time).unwrap_or_default());
        let counts = [row.tally.total(), row.tally.failed].map(|count| count.to_string());
        [&[label][..], &counts, &times, &[cause_codes(row, groups).join(", ")]].concat()
    };
    let headings = ["Service and endpoint", "Attempts", "Failed", "p50", "p90", "p99", "Max", "Causes"];
    let mut rows = vec![headings.map(String::from).into()];
    for service in stats::services(groups) {
        rows.push(cells(&service, name(&service)));
        let endpoints = stats::endpoints(groups, &service);
        if endpoints.iter().any(|row| row.example.dnat.is_some()) {
            rows.extend(endpoints.iter().map(|row| cells(row, format!("└ {}", name(row)))));
        }
    }
    Table { title: "Services", rows, numbers: 1..7 }
}

fn causes_table(faults: &[(Row, bool)], groups: &[Group]) -> Table {
    let cells = |(row, _): &(Row, bool)| {
        let (fault, (first, last)) = (row.fault(groups)?, first_and_last(row, groups));
        let (code, culprit) = (fault.code.to_string(), fault.culprit.to_string());
        Some(vec![code, row.tally.failed.to_string(), culprit, date(first), date(last), row.targets(groups)])
    };
    let headings = ["Cause", "Attempts", "Found on", "First", "Last", "Services"].map(String::from).into();
    Table {
        title: "Causes",
        rows: [headings].into_iter().chain(faults.iter().filter_map(cells)).collect(),
        numbers: 1..2,
    }
}

impl Table {
    fn text(&self, look: Look) -> String {
        let width = |column: usize| self.rows.iter().map(|row| display_width(&printable(&row[column]))).max();
        let widths: Vec<_> = (0..self.rows[0].len()).filter_map(width).collect();
        let line = |(index, row): (usize, &Vec<String>)| {
            let cell = |(column, (cell, width)): (usize, (&String, &usize))| match self.numbers.contains(&column) {
                true => format!("{:>width$}", printable(cell)),
                false => format!("{:width$}", printable(cell)),
            };
            let cells: Vec<_> = row.iter().zip(&widths).enumerate().map(cell).collect();
            look.paint(if index == 0 { Style::new().bold() } else { Style::new() }, cells.join("  ").trim_end()) + "\n"
        };
        self.rows.iter().enumerate().map(line).collect()
    }

    fn markdown(&self) -> String {
        let line = |row: &Vec<String>| format!("| {} |\n", Vec::from_iter(row.iter().map(|it| escape(it))).join(" | "));
        let rule: String = (0..self.rows[0].len())
            .map(|column| if self.numbers.contains(&column) { "--:|" } else { "---|" })
            .collect();
        format!("{}|{rule}\n{}", line(&self.rows[0]), String::from_iter(self.rows[1..].iter().map(line)))
    }
}
