//! A row's attempts over time, in one line of text.

use ratatui::text::{Line, Span};

use super::theme::{BAD, FAINT, GOOD};
use crate::stats::{BUCKETS, Fate, Row, Snapshot};

const BARS: [&str; 8] = ["▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];

/// The length for a pane of this width. Each divides [`BUCKETS`], so that every bar is as long a time.
pub fn length(width: u16) -> usize {
    match width {
        ..76 => 12,
        76..96 => 15,
        96..140 => 20,
        140.. => 30,
    }
}

/// "LAST 60s".
pub fn heading(snapshot: &Snapshot) -> String {
    match snapshot.timeline.seconds() {
        seconds @ ..=60 => format!("LAST {seconds}s"),
        seconds => format!("LAST {}m", seconds / 60),
    }
}

/// A bar's height is its attempts, and it is red if any failed.
pub fn line(row: &Row, snapshot: &Snapshot, length: usize) -> Line<'static> {
    let mut bars = vec![(0, false); length];
    for group in row.members(&snapshot.groups) {
        for (bucket, count) in snapshot.timeline.place(&group.history) {
            let (attempts, has_failure) = &mut bars[bucket * length / BUCKETS];
            *attempts += count;
            *has_failure |= count > 0 && group.key.fate == Fate::Failed;
        }
    }
    let most = bars.iter().map(|(attempts, _)| *attempts).max().unwrap_or(0);
    let bar = |(attempts, has_failure): (u64, bool)| match attempts {
        0 => Span::styled("·", FAINT),
        _ => {
            let height = (attempts * BARS.len() as u64).div_ceil(most) as usize;
            Span::styled(BARS[height - 1], if has_failure { BAD } else { GOOD })
        }
    };
    bars.into_iter().map(bar).collect()
}
