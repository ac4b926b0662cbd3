//! The causes, grouped and counted.

use ratatui::{buffer::Buffer, layout::Rect, text::Line};

use super::{
    Context,
    table::{self, Column},
    theme::{BAD, FAINT, PLAIN, span},
};
use crate::stats::{Row, Subject};
use crate::{story::time_of_day, tui::view::Pane};

pub fn draw(context: Context, area: Rect, buffer: &mut Buffer) {
    let groups = &context.snapshot.groups;
    let columns = [
        Column::number("COUNT"),
        Column::text("CAUSE"),
        Column::text("AT FAULT").cut_to(24),
        Column::text("LATEST").dispensable(3),
        Column::text("RULE").cut_to(36).dispensable(1),
        Column::text("SERVICES").cut_to(10).dispensable(2),
    ];
    let cells = |row: &Row| {
        let latest = row.members(groups).map(|group| group.latest.time).max().unwrap_or(row.example.time);
        let rule = if let Subject::Cause(fault) = &row.subject { fault.rule.as_ref() } else { None };
        [
            span(row.tally.failed, BAD.bold()).into(),
            span(row.subject.name(), BAD).into(),
            Line::from_iter(row.culprit(groups).map(|culprit| span(culprit.brief(), PLAIN))),
            span(format!("{:.8}", time_of_day(latest)), FAINT).into(),
            Line::from_iter(rule.map(|rule| span(rule, PLAIN))),
            span(row.targets(groups), PLAIN).into(),
        ]
    };
    table::draw(context, Pane::Causes, columns, cells, area, buffer);
}
