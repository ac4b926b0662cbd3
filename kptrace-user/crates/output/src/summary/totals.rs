//! The few lines that end the text output.

use model::text;

use super::{Summary, cause_codes, name};
use crate::stats::{self, Group, Row, Tally};

const SERVICES: usize = 5;
const ENDPOINTS: usize = 5;

impl Summary {
    /// Empty if there was no attempt. The text is not yet safe for a terminal.
    pub fn totals(&self) -> Vec<String> {
        let groups = self.stats.by_culprit();
        let (tally, services) = (Tally::of(&groups), stats::services(&groups));
        if tally.total() == 0 {
            return Vec::new();
        }
        let mut lines =
            vec![format!("{}, {} with a fault", text::count(tally.total() as usize, "attempt"), tally.failed)];
        if tally.total() == 1 {
            return lines;
        }
        for service in services.iter().take(SERVICES) {
            lines.push(line(service, &groups));
            let endpoints = stats::endpoints(&groups, service);
            if endpoints.len() > 1 {
                lines.extend(endpoints.iter().take(ENDPOINTS).map(|row| format!("  {}", line(row, &groups))));
                lines.extend(rest(endpoints.len(), ENDPOINTS).map(|words| format!("  {words}")));
            }
        }
        lines.extend(rest(services.len(), SERVICES));
        lines
    }
}

fn rest(all: usize, shown: usize) -> Option<String> {
    (all > shown).then(|| format!("and {} more, which --summary lists", all - shown))
}

fn line(row: &Row, groups: &[Group]) -> String {
    let (codes, times) = (cause_codes(row, groups), row.times(groups));
    let causes = if codes.is_empty() { String::new() } else { format!(" ({})", text::list(codes)) };
    let times = times.percentile(50).zip(times.percentile(99));
    let times = times.map(|(median, tail)| format!("; p50 {}, p99 {}", text::time(median), text::time(tail)));
    format!("{}: {} of {} failed{causes}{}", name(row), row.tally.failed, row.tally.total(), times.unwrap_or_default())
}
