//! The selected Service by endpoint, so that "one in three fails" points at a pod or a node.

use ratatui::{buffer::Buffer, layout::Rect, text::Line};

use super::{
    Context,
    table::{self, Column},
    theme::{self, BAD, FAINT, GOOD, PLAIN, span},
};
use crate::{
    stats::{Row, Tally},
    tui::view::Pane,
};

pub fn draw(context: Context, area: Rect, buffer: &mut Buffer) {
    let columns = [
        Column::text("ENDPOINT").cut_to(16),
        Column::text("POD").cut_to(10).dispensable(1),
        Column::text("NODE").cut_to(8).dispensable(2),
        Column::number("ANSWERED"),
        Column::number("FAILED"),
        Column::number("FAIL%").dispensable(3),
        Column::number("P50").dispensable(6),
        Column::number("P99").dispensable(4),
        Column::text("AT FAULT").cut_to(16),
        Column::text("CAUSE").cut_to(14).dispensable(5),
    ];
    let cells = |row: &Row| {
        let (pod, times) = (row.pod(), row.times(&context.snapshot.groups));
        [
            span(row.subject.name(), PLAIN).into(),
            Line::from_iter(pod.map(|pod| span(&pod.name.name, PLAIN))),
            Line::from_iter(pod.and_then(|pod| pod.node.as_ref()).map(|node| span(node, PLAIN))),
            theme::count(row.tally.answered, GOOD).into(),
            theme::count(row.tally.failed, BAD.bold()).into(),
            span(failed_share(row.tally), if row.tally.failed > 0 { BAD } else { FAINT }).into(),
            theme::time(times.percentile(50)),
            theme::time(times.percentile(99)),
            Line::from_iter(row.culprit(&context.snapshot.groups).map(|culprit| span(culprit.brief(), BAD))),
            Line::from_iter(row.example.cause.as_ref().map(|cause| span(cause.code, BAD))),
        ]
    };
    table::draw(context, Pane::Endpoints, columns, cells, area, buffer);
}

/// Only none is 0%, and only all is 100%.
fn failed_share(tally: Tally) -> String {
    match tally.failed * 100 / tally.total().max(1) {
        0 if tally.failed > 0 => "<1%".into(),
        share => format!("{share}%"),
    }
}
