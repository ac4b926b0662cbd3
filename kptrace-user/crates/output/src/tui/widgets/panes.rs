//! The four lists and the story: all at once if there is room, else one list at a time.

use ratatui::{
    buffer::Buffer,
    layout::{
        Constraint::{Fill, Length},
        Layout, Rect,
    },
    text::{Line, Span},
    widgets::Widget,
};

use super::{
    Context, attempts, causes, endpoints, services, story,
    theme::{self, ACCENT, FAINT, PLAIN, STRONG, span},
};
use crate::tui::view::Pane;

const WIDE_COLUMNS: u16 = 120;
const WIDE_ROWS: u16 = 24;
/// A pane's borders and its headings.
const TRIM: u16 = 3;

/// Returns how many lines the story can scroll.
pub fn draw(context: Context, area: Rect, buffer: &mut Buffer) -> usize {
    let is_wide = area.width >= WIDE_COLUMNS && area.height >= WIDE_ROWS;
    let rest = if is_wide { draw_all(context, area, buffer) } else { draw_tabs(context, area, buffer) };
    story::draw(context, theme::padded_frame(), rest, buffer)
}

/// Returns the room that is left for the story.
fn draw_all(context: Context, area: Rect, buffer: &mut Buffer) -> Rect {
    let fitted = |pane| height(context, pane, area.height / 4);
    let top_height = fitted(Pane::Services).max(fitted(Pane::Endpoints)).max(TRIM + 3);
    let [top, bottom] = Layout::vertical([Length(top_height), Fill(1)]).areas(area);
    let halves = Layout::horizontal([Fill(1), Fill(1)]);
    let ([services, endpoints], [left, rest]) = (halves.areas(top), halves.areas(bottom));
    let [causes, attempts] = Layout::vertical([Length(fitted(Pane::Causes)), Fill(1)]).areas(left);
    for (pane, area) in Pane::ALL.into_iter().zip([services, endpoints, causes, attempts]) {
        let title = theme::title(name(context, pane).into_iter().chain(subtitle(context, pane, " ")));
        draw_pane(context, pane, title, area, buffer);
    }
    rest
}

fn draw_tabs(context: Context, area: Rect, buffer: &mut Buffer) -> Rect {
    let focus = context.view.focus;
    let most = if focus == Pane::Attempts { area.height / 2 } else { area.height * 2 / 5 };
    let [top, rest] = Layout::vertical([Length(height(context, focus, most)), Fill(1)]).areas(area);
    let tabs = Pane::ALL.map(|pane| name(context, pane).to_vec()).join(&Span::raw("  "));
    draw_pane(context, focus, theme::title(tabs), top, buffer);
    if let Some(subtitle) = subtitle(context, focus, "").filter(|_| top.height > TRIM && top.width > 16) {
        let edge = Rect { x: top.x + 1, y: top.bottom() - 1, width: top.width - 16, height: 1 };
        let title = theme::title([subtitle]);
        theme::put(&title, Rect { width: edge.width.min(title.width() as u16), ..edge }, buffer);
    }
    rest
}

fn height(context: Context, pane: Pane, most: u16) -> u16 {
    (context.scene.list(pane).rows.len().min(most.into()) as u16 + TRIM).min(most).max(TRIM + 1)
}

fn name(context: Context, pane: Pane) -> [Span<'static>; 2] {
    let style = if pane == context.view.focus { ACCENT.bold().reversed() } else { STRONG };
    let edge = if pane == context.view.focus { " " } else { "" };
    [span(format!("{} ", pane as usize + 1), FAINT), span(format!("{edge}{}{edge}", pane.name()), style)]
}

/// Whose rows they are, if they are not everyone's.
fn subtitle(context: Context, pane: Pane, gap: &str) -> Option<Span<'static>> {
    let subject = match pane {
        Pane::Endpoints => &context.scene.list(Pane::Services).row()?.subject,
        Pane::Attempts => context.view.scope.as_ref()?,
        Pane::Services | Pane::Causes => return None,
    };
    Some(span(format!("{gap}of {}", subject.name()), PLAIN))
}

fn draw_pane(context: Context, pane: Pane, title: Line, area: Rect, buffer: &mut Buffer) {
    let list = context.scene.list(pane);
    let mut frame = theme::frame(pane == context.view.focus).title(title);
    if list.rows.len() > area.height.saturating_sub(TRIM).into() {
        let place = span(format!("{} of {}", list.selected + 1, list.rows.len()), FAINT);
        frame = frame.title_bottom(theme::title([place]).right_aligned());
    }
    let inner = frame.inner(area);
    frame.render(area, buffer);
    let draw = [services::draw, endpoints::draw, causes::draw, attempts::draw][pane as usize];
    draw(context, inner, buffer);
}
