//! The look. It uses the terminal's own palette and background, which suit a light theme as well as
//! a dark one, and no colour is the only sign of anything.

use model::text::printable;
use ratatui::{
    buffer::Buffer,
    layout::Rect,
    style::{Color, Style},
    text::{Line, Span},
    widgets::{Block, BorderType, Borders, Padding, Widget},
};

use crate::stats::Fate;

pub const PLAIN: Style = Style::new();
pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dim();
pub const ACCENT: Style = Style::new().fg(Color::Cyan);
pub const GOOD: Style = Style::new().fg(Color::Green);
pub const BAD: Style = Style::new().fg(Color::Red);
pub const DOUBT: Style = Style::new().fg(Color::Magenta);

/// The one way by which text that is not a literal reaches the screen.
pub fn span(text: impl ToString, style: Style) -> Span<'static> {
    Span::styled(printable(&text.to_string()).into_owned(), style)
}

pub fn of_fate(fate: Fate) -> Style {
    match fate {
        Fate::Answered => GOOD,
        Fate::Failed => BAD,
        Fate::Unknown => DOUBT,
    }
}

/// A count, which stands out unless it is zero.
pub fn count(number: u64, style: Style) -> Span<'static> {
    span(number, if number == 0 { FAINT } else { style })
}

pub fn frame(has_focus: bool) -> Block<'static> {
    Block::bordered().border_type(BorderType::Rounded).border_style(if has_focus { ACCENT } else { FAINT })
}

/// A frame for prose.
pub fn padded_frame() -> Block<'static> {
    frame(false).padding(Padding::horizontal(1))
}

/// A frame without sides, which would otherwise be copied with the text.
pub fn sheet() -> Block<'static> {
    padded_frame().borders(Borders::TOP | Borders::BOTTOM)
}

/// A title takes the style of its border unless it says otherwise.
pub fn title(spans: impl IntoIterator<Item = Span<'static>>) -> Line<'static> {
    let spans = [Span::raw(" ")].into_iter().chain(spans).chain([Span::raw(" ")]);
    Line::from_iter(spans).style(Style::new().fg(Color::Reset).not_dim())
}

/// Draws one line, with an ellipsis if it is cut.
pub fn put(line: &Line, area: Rect, buffer: &mut Buffer) {
    line.render(area, buffer);
    if line.width() > usize::from(area.width)
        && !area.is_empty()
        && let Some(cell) = buffer.cell_mut((area.right() - 1, area.y))
    {
        cell.set_symbol("…");
    }
}

pub fn time(time: Option<std::time::Duration>) -> Line<'static> {
    Line::from_iter(time.map(|time| span(model::text::time(time), PLAIN)))
}
