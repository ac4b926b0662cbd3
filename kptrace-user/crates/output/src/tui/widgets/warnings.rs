//! What would have gone to stderr: the latest warning in a line, and everything on a page.

use model::text;
use ratatui::{buffer::Buffer, layout::Rect, text::Line};

use super::{
    Context,
    page::Page,
    theme::{self, DOUBT, FAINT, PLAIN, STRONG, span},
};
use crate::tui::view::Mode;

pub fn latest(context: Context) -> Option<Line<'static>> {
    let warnings = || context.messages.iter().filter(|message| message.is_warning);
    let latest = warnings().next_back().filter(|_| matches!(context.view.mode, Mode::Panes))?;
    let count = text::count(warnings().count(), "warning");
    Some(Line::from(vec![span(format!("{count} (w): "), DOUBT.bold()), span(&latest.text, DOUBT)]))
}

pub fn draw(context: Context, area: Rect, buffer: &mut Buffer) -> usize {
    let frame = theme::sheet().title(theme::title([span("Warnings", STRONG), span(", newest first", FAINT)]));
    let mut page = Page::new(&frame, area);
    if context.messages.is_empty() {
        page.paragraph(Vec::new(), "There are none.", FAINT);
    }
    for message in context.messages.iter().rev() {
        let mark = if message.is_warning { span("! ", DOUBT.bold()) } else { span("· ", FAINT) };
        let repeats = if message.times > 1 { format!(" ({} times)", message.times) } else { String::new() };
        page.paragraph(vec![mark], &format!("{}{repeats}", message.text), PLAIN);
    }
    page.draw(frame, context.view.scroll, "j k", area, buffer)
}
