//! The key table, from which both the key handler and the help are made.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use self::Key::{Control, Letter, Named};
use super::view::Pane;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    /// By so many rows, or lines of a page.
    Move(isize),
    /// By so many lines of the story, whichever pane has the focus.
    Scroll(isize),
    Cycle(isize),
    Focus(Pane),
    Open,
    Story,
    Back,
    Filter,
    FailuresOnly,
    Pause,
    Save,
    TraceRules,
    Warnings,
    Help,
    Quit,
}

#[derive(Clone, Copy, PartialEq)]
enum Key {
    Letter(char),
    Control(char),
    Named(KeyCode),
}

/// One line of the help, and the keys that it speaks of.
pub struct Binding {
    pub label: &'static str,
    pub help: &'static str,
    keys: &'static [(Key, Action)],
}

const PAGE: isize = 10;

pub const BINDINGS: &[Binding] = &[
    Binding {
        label: "↑ ↓  k j",
        help: "Select a row, or scroll a page",
        keys: &[
            (Named(KeyCode::Up), Action::Move(-1)),
            (Letter('k'), Action::Move(-1)),
            (Named(KeyCode::Down), Action::Move(1)),
            (Letter('j'), Action::Move(1)),
        ],
    },
    Binding {
        label: "PgUp PgDn  ^b ^f",
        help: "The same, by ten",
        keys: &[
            (Named(KeyCode::PageUp), Action::Move(-PAGE)),
            (Control('b'), Action::Move(-PAGE)),
            (Control('u'), Action::Move(-PAGE)),
            (Named(KeyCode::PageDown), Action::Move(PAGE)),
            (Control('f'), Action::Move(PAGE)),
            (Control('d'), Action::Move(PAGE)),
        ],
    },
    Binding {
        label: "Home End  g G",
        help: "Follow the top row; go to the last",
        keys: &[
            (Named(KeyCode::Home), Action::Move(isize::MIN)),
            (Letter('g'), Action::Move(isize::MIN)),
            (Named(KeyCode::End), Action::Move(isize::MAX)),
            (Letter('G'), Action::Move(isize::MAX)),
        ],
    },
    Binding {
        label: "← →  h l  Tab",
        help: "The previous or next pane",
        keys: &[
            (Named(KeyCode::Left), Action::Cycle(-1)),
            (Letter('h'), Action::Cycle(-1)),
            (Named(KeyCode::BackTab), Action::Cycle(-1)),
            (Named(KeyCode::Right), Action::Cycle(1)),
            (Letter('l'), Action::Cycle(1)),
            (Named(KeyCode::Tab), Action::Cycle(1)),
        ],
    },
    Binding {
        label: "1 2 3 4",
        help: "Services, Endpoints, Causes, Attempts",
        keys: &[
            (Letter('1'), Action::Focus(Pane::Services)),
            (Letter('2'), Action::Focus(Pane::Endpoints)),
            (Letter('3'), Action::Focus(Pane::Causes)),
            (Letter('4'), Action::Focus(Pane::Attempts)),
        ],
    },
    Binding {
        label: "Enter",
        help: "List the row's attempts; on an attempt, open its story",
        keys: &[(Named(KeyCode::Enter), Action::Open)],
    },
    Binding { label: "d", help: "The story on the whole screen, to copy from", keys: &[(Letter('d'), Action::Story)] },
    Binding {
        label: "K J",
        help: "Scroll the story",
        keys: &[(Letter('K'), Action::Scroll(-3)), (Letter('J'), Action::Scroll(3))],
    },
    Binding { label: "/", help: "Filter by words; !word excludes", keys: &[(Letter('/'), Action::Filter)] },
    Binding { label: "f", help: "Failures only", keys: &[(Letter('f'), Action::FailuresOnly)] },
    Binding {
        label: "p  Space",
        help: "Pause the screen; tracing goes on",
        keys: &[(Letter('p'), Action::Pause), (Letter(' '), Action::Pause)],
    },
    Binding { label: "s", help: "Save the story as Markdown, for a ticket", keys: &[(Letter('s'), Action::Save)] },
    Binding {
        label: "t",
        help: "Trace rules, which adds an nftables table; again, stop",
        keys: &[(Letter('t'), Action::TraceRules)],
    },
    Binding { label: "w", help: "Warnings", keys: &[(Letter('w'), Action::Warnings)] },
    Binding { label: "Esc", help: "Go back, or clear the filter", keys: &[(Named(KeyCode::Esc), Action::Back)] },
    Binding { label: "?", help: "This help", keys: &[(Letter('?'), Action::Help)] },
    Binding {
        label: "q  ^c",
        help: "Quit, and print the causes",
        keys: &[(Letter('q'), Action::Quit), (Control('c'), Action::Quit)],
    },
];

pub fn action(event: KeyEvent) -> Option<Action> {
    let pressed = match event.code {
        KeyCode::Char(letter) if event.modifiers.contains(KeyModifiers::CONTROL) => Control(letter),
        KeyCode::Char(letter) => Letter(letter),
        code => Named(code),
    };
    BINDINGS.iter().flat_map(|binding| binding.keys).find(|(key, _)| *key == pressed).map(|(_, action)| *action)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_key_has_two_meanings() {
        let keys: Vec<_> = BINDINGS.iter().flat_map(|binding| binding.keys).map(|(key, _)| key).collect();
        assert!(keys.iter().enumerate().all(|(index, key)| !keys[..index].contains(key)));
    }
}
