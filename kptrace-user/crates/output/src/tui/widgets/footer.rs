//! The last line: the filter, a notice, or the keys that matter most.

use ratatui::text::{Line, Span};

use super::{
    Context,
    theme::{ACCENT, DOUBT, FAINT, PLAIN, STRONG, span},
};
use crate::tui::view::Mode;

/// The later ones give way on a narrow screen.
const PANE_HINTS: &[(&str, &str)] = &[
    ("?", "help"),
    ("q", "quit"),
    ("Tab", "pane"),
    ("d", "story"),
    ("/", "filter"),
    ("f", "failures"),
    ("p", "pause"),
    ("s", "save"),
    ("Enter", "open"),
    ("↑↓", "select"),
];
const STORY_HINTS: &[(&str, &str)] = &[("Esc", "back"), ("↑↓", "scroll"), ("s", "save"), ("?", "help"), ("q", "quit")];
const PAGE_HINTS: &[(&str, &str)] = &[("Esc", "back"), ("↑↓", "scroll"), ("q", "quit")];
const FILTER_HINTS: &[(&str, &str)] = &[("Enter", "keep"), ("Esc", "clear"), ("!word", "exclude")];

pub fn line(Context { view, .. }: Context, width: u16) -> Line<'static> {
    if let Some(notice) = &view.notice {
        return span(notice, STRONG).into();
    }
    let mut line = Line::default();
    if view.is_typing {
        line.extend([span("/", ACCENT.bold()), span(&view.filter, STRONG), span(" ", PLAIN.reversed()), "  ".into()]);
    } else if !view.filter.is_empty() {
        line.extend([span(format!(" /{} ", view.filter), DOUBT.reversed()), Span::raw(" ")]);
    }
    if view.is_failures_only {
        line.extend([span(" failures only ", DOUBT.reversed()), Span::raw(" ")]);
    }
    let hints = match view.mode {
        _ if view.is_typing => FILTER_HINTS,
        Mode::Panes => PANE_HINTS,
        Mode::Story(_) => STORY_HINTS,
        Mode::Help | Mode::Warnings => PAGE_HINTS,
    };
    for (key, meaning) in hints {
        let hint = Line::from(vec![span(key, ACCENT.bold()), span(format!(" {meaning}  "), FAINT)]);
        if line.width() + hint.width() > width.into() {
            break;
        }
        line.extend(hint);
    }
    line
}
