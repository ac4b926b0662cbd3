//! The key table, as a page.

use ratatui::{buffer::Buffer, layout::Rect};

use super::{
    Context,
    page::Page,
    theme::{self, ACCENT, PLAIN, STRONG, span},
};
use crate::tui::keys::BINDINGS;

pub fn draw(context: Context, area: Rect, buffer: &mut Buffer) -> usize {
    let frame = theme::padded_frame().title(theme::title([span("Keys", STRONG)]));
    let mut page = Page::new(&frame, area);
    let column = BINDINGS.iter().map(|binding| binding.label.chars().count()).max().unwrap_or(0) + 3;
    for binding in BINDINGS {
        page.paragraph(vec![span(format!("{:column$}", binding.label), ACCENT.bold())], binding.help, PLAIN);
    }
    page.draw(frame, context.view.scroll, "j k", area, buffer)
}
