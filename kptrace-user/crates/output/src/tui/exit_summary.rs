//! What stays in the scrollback when the view has closed.

use std::io::{self, Write};

use anstyle::Style;
use anyhow::Result;
use host::logging;
use model::{report::Loss, text};

use crate::stats::{self, Stats, Tally};
use crate::{ignore_closed_pipe, story::Look};

/// The commonest causes get their story, and the others a line.
const STORIES: usize = 3;
const LINES: usize = 20;

pub fn print(stats: &Stats) -> Result<()> {
    let written = io::stdout().write_all(causes(stats, Look::for_stdout()).as_bytes());
    if stats.tracing.lost != Loss::default() {
        log::warn!("lost {}", stats.tracing.lost);
    }
    let tally = Tally::of(&stats.groups);
    logging::say(&match stats.tracing.silence.as_ref().filter(|_| tally.total() == 0) {
        Some((summary, hints)) => format!("{summary}. {}", hints.join(" ")),
        None => format!("{}, {} with a fault", text::count(tally.total() as usize, "attempt"), tally.failed),
    });
    ignore_closed_pipe(written)
}

pub fn causes(stats: &Stats, look: Look) -> String {
    let groups = stats.by_culprit();
    let (rows, mut words) = (stats::causes(&groups), String::new());
    for (index, row) in rows.iter().enumerate().take(LINES) {
        let Some(fault) = row.fault(&groups) else { continue };
        let (attempts, targets) = (text::count(row.tally.failed as usize, "attempt"), row.targets(&groups));
        let title = format!("{} on {}: {attempts} to {targets}", fault.code, fault.culprit);
        words += &(look.paint(Style::new().bold(), &title) + "\n");
        if index < STORIES {
            words += &format!("{}\n\n{}\n", look.headline(&row.example), look.story(&row.example));
        }
    }
    if rows.len() > LINES {
        words += &format!("and {}\n", text::count(rows.len() - LINES, "rarer cause"));
    }
    words
}
