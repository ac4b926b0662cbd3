//! Each Service, or port without one, with its counts.

use ratatui::{buffer::Buffer, layout::Rect, text::Line};

use super::{
    Context, sparkline,
    table::{self, Column},
    theme::{self, BAD, DOUBT, GOOD, PLAIN, span},
};
use crate::stats::Row;
use crate::tui::view::Pane;

pub fn draw(context: Context, area: Rect, buffer: &mut Buffer) {
    let columns = [
        Column::text("SERVICE").cut_to(if area.width < 70 { 20 } else { 34 }),
        Column::number("ANSWERED"),
        Column::number("FAILED"),
        Column::number("UNKNOWN").dispensable(4),
        Column::number("P50").dispensable(5),
        Column::number("P99").dispensable(2),
        Column::graph(&sparkline::heading(context.snapshot)).dispensable(1),
        Column::text("AT FAULT").cut_to(16),
        Column::text("CAUSE").cut_to(14).dispensable(3),
    ];
    let cells = |row: &Row| {
        let times = row.times(&context.snapshot.groups);
        [
            span(row.subject.name(), PLAIN).into(),
            theme::count(row.tally.answered, GOOD).into(),
            theme::count(row.tally.failed, BAD.bold()).into(),
            Line::from_iter((row.tally.unknown > 0).then(|| span(row.tally.unknown, DOUBT))),
            theme::time(times.percentile(50)),
            theme::time(times.percentile(99)),
            sparkline::line(row, context.snapshot, sparkline::length(area.width)),
            Line::from_iter(row.culprit(&context.snapshot.groups).map(|culprit| span(culprit.brief(), BAD))),
            Line::from_iter(row.example.cause.as_ref().map(|cause| span(cause.code, BAD))),
        ]
    };
    table::draw(context, Pane::Services, columns, cells, area, buffer);
}
