//! The latest attempts, newest first.

use model::report::Cause;
use ratatui::{buffer::Buffer, layout::Rect, text::Line};

use super::{
    Context,
    table::{self, Column},
    theme::{self, BAD, FAINT, PLAIN, span},
};
use crate::stats::{Fate, Row};
use crate::{
    story::{handling, time_of_day},
    tui::view::Pane,
};

pub fn draw(context: Context, area: Rect, buffer: &mut Buffer) {
    let has_many_nodes = context.snapshot.tracing.nodes.len() > 1;
    let columns = [
        Column::text("TIME"),
        Column::text("NODE").cut_to(10),
        Column::text("OUTCOME"),
        Column::number("TOOK").dispensable(2),
        Column::text("CLIENT").cut_to(21),
        Column::text("DESTINATION").dispensable(3),
        Column::text("RESULT").cut_to(13).dispensable(1),
    ];
    let cells = |row: &Row| {
        let report = &row.example;
        let result = match (&report.cause, &report.pod) {
            (Some(Cause { culprit: Some(culprit), code, .. }), _) => span(format!("{}: {code}", culprit.brief()), BAD),
            (Some(cause), _) => span(cause.code, BAD),
            (None, Some(pod)) => span(pod, PLAIN),
            (None, None) => span(handling(report), PLAIN),
        };
        [
            span(time_of_day(report.time), FAINT).into(),
            Line::from_iter(has_many_nodes.then(|| span(&report.node, PLAIN))),
            span(report.headline(), theme::of_fate(Fate::of(report))).into(),
            theme::time(report.answer_time()),
            span(report.client, PLAIN).into(),
            span(report.destination, PLAIN).into(),
            result.into(),
        ]
    };
    table::draw(context, Pane::Attempts, columns, cells, area, buffer);
}
