//! The screen before the first attempt: what it is waiting for.

use ratatui::{buffer::Buffer, layout::Rect, widgets::Padding};

use super::{
    Context,
    page::Page,
    theme::{self, ACCENT, PLAIN, STRONG, span},
};

const MAX_TEXT_WIDTH: u16 = 72;

pub fn draw(Context { snapshot, view, .. }: Context, area: Rect, buffer: &mut Buffer) -> usize {
    let side = (area.width.saturating_sub(MAX_TEXT_WIDTH + 2) / 2).max(1);
    let frame = theme::frame(false).padding(Padding::new(side, side, area.height / 5, 0));
    let mut page = Page::new(&frame, area);
    let selection = snapshot.tracing.setup.as_ref().map_or("the selection", |setup| &setup.selection);
    let requests = snapshot.tracing.setup.as_ref().map_or("packet".into(), |setup| setup.requests());
    if snapshot.timeline.is_replay {
        let words =
            if snapshot.is_complete { "The recording has no attempt to show." } else { "Reading the recording." };
        page.paragraph(Vec::new(), words, STRONG);
    } else {
        page.paragraph(Vec::new(), &format!("Waiting for a {requests} to {selection}."), STRONG);
        page.gap();
        let advice = "Make a new connection, from another machine if you can. One that is already open is shown only if it \
                      fails, as is a new one with --failures.";
        page.paragraph(Vec::new(), advice, PLAIN);
    }
    for hint in snapshot.tracing.silence.iter().flat_map(|(_, hints)| hints) {
        page.gap();
        page.paragraph(vec![span("● ", ACCENT)], hint, PLAIN);
    }
    page.draw(frame, view.scroll, "J K", area, buffer)
}
