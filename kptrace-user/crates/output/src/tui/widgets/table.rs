//! A list in columns that fit their text, and give way in order on a narrow screen.

use ratatui::{
    buffer::Buffer,
    layout::Rect,
    style::{Color, Style},
    text::Line,
};

use super::{
    Context,
    theme::{self, ACCENT, FAINT, span},
};
use crate::stats::Row;
use crate::tui::view::Pane;

const GAP: usize = 2;
/// The mark of the selected row, and a space.
const GUTTER: u16 = 2;

pub struct Column {
    heading: String,
    kind: Kind,
    /// Its text may be cut down to this width.
    least: usize,
    /// The column with the highest goes first.
    dispensability: u8,
}

#[derive(PartialEq)]
enum Kind {
    Text,
    Number,
    /// The selection's bar stops before it, since reversed bars would read upside down.
    Graph,
}

impl Column {
    pub fn text(heading: &str) -> Self {
        Self { heading: heading.into(), kind: Kind::Text, least: usize::MAX, dispensability: 0 }
    }

    pub fn number(heading: &str) -> Self {
        Self { kind: Kind::Number, ..Self::text(heading) }
    }

    pub fn graph(heading: &str) -> Self {
        Self { kind: Kind::Graph, ..Self::text(heading) }
    }

    pub fn cut_to(self, least: usize) -> Self {
        Self { least, ..self }
    }

    pub fn dispensable(self, dispensability: u8) -> Self {
        Self { dispensability, ..self }
    }
}

/// Only the rows in sight are asked for their cells. A column whose cells are all empty is left out.
pub fn draw<const N: usize>(
    context: Context,
    pane: Pane,
    columns: [Column; N],
    cells: impl Fn(&Row) -> [Line<'static>; N],
    area: Rect,
    buffer: &mut Buffer,
) {
    let list = context.scene.list(pane);
    if area.height == 0 || area.width <= GUTTER {
        return;
    }
    let text_area = Rect { x: area.x + GUTTER, width: area.width - GUTTER - 1, ..area };
    if list.rows.is_empty() {
        let is_filtered = !context.view.filter.is_empty();
        let words = match pane {
            _ if is_filtered => "Nothing matches the filter. Esc clears it.",
            Pane::Attempts if context.view.scope.is_some() => "None of these is among the latest. Esc lists all.",
            _ => "No attempt has failed.",
        };
        return theme::put(&span(words, FAINT).into(), Rect { height: 1, ..text_area }, buffer);
    }
    let height = usize::from(area.height - 1);
    let first = list.selected.saturating_sub(height / 2).min(list.rows.len().saturating_sub(height));
    let rows: Vec<_> = list.rows.iter().skip(first).take(height).map(cells).collect();
    let widths = fit(&columns, &rows, text_area.width.into());
    let headings = columns.each_ref().map(|column| Line::from(span(&column.heading, FAINT)));
    for (cells, line) in [&headings].into_iter().chain(&rows).zip(text_area.rows()) {
        let mut x = usize::from(line.x);
        for ((cell, column), width) in cells.iter().zip(&columns).zip(widths).filter(|(_, width)| *width > 0) {
            let indent = if column.kind == Kind::Number { width.saturating_sub(cell.width()) } else { 0 };
            let place = Rect { x: (x + indent) as u16, width: (width - indent) as u16, ..line };
            theme::put(cell, place.intersection(line), buffer);
            x += width + GAP;
        }
    }
    if let Some(line) = area.rows().nth(list.selected - first + 1) {
        if pane == context.view.focus {
            let graph = (0..N).find(|&index| columns[index].kind == Kind::Graph && widths[index] > 0);
            let before = |graph| widths[..graph].iter().filter(|width| **width > 0).map(|width| width + GAP).sum();
            let width = graph.map(before).map_or(line.width, |width: usize| GUTTER + width as u16 - 1);
            buffer.set_style(
                Rect { width, ..line }.intersection(line),
                Style::new().fg(Color::Reset).not_dim().reversed(),
            );
        }
        let style = if pane == context.view.focus { Style::new() } else { ACCENT };
        buffer.set_string(line.x, line.y, "›", style);
    }
}

/// The width of each column, which is zero for one that is left out.
fn fit<const N: usize>(columns: &[Column; N], rows: &[[Line; N]], room: usize) -> [usize; N] {
    let mut widths: [usize; N] = std::array::from_fn(|index| {
        let widest = rows.iter().map(|cells| cells[index].width()).max().unwrap_or(0);
        if widest == 0 { 0 } else { widest.max(columns[index].heading.len()).min(room) }
    });
    let excess = |widths: &[usize; N]| {
        widths.iter().filter(|width| **width > 0).map(|width| width + GAP).sum::<usize>().saturating_sub(room + GAP)
    };
    while excess(&std::array::from_fn(|index| widths[index].min(columns[index].least))) > 0 {
        let candidates = (0..N).filter(|&index| widths[index] > 0 && columns[index].dispensability > 0);
        let Some(index) = candidates.max_by_key(|&index| columns[index].dispensability) else { break };
        widths[index] = 0;
    }
    for index in (0..N).rev() {
        widths[index] -= excess(&widths).min(widths[index].saturating_sub(columns[index].least));
    }
    // On a tiny screen, names give way rather than push the counts off it.
    for index in (0..N).filter(|&index| columns[index].least != usize::MAX) {
        widths[index] -= excess(&widths).min(widths[index].saturating_sub(columns[index].heading.len()));
    }
    widths
}
