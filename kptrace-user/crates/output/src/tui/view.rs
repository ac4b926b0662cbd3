//! What the user has chosen to look at, and how keys change that.

use std::sync::Arc;

use model::report::Report;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::{
    keys::{self, Action},
    scene::Scene,
};
use crate::stats::{Row, Subject};

const MAX_FILTER: usize = 200;

#[derive(Default)]
pub struct View {
    pub mode: Mode,
    pub focus: Pane,
    /// A pane without a cursor follows its top row, which is the worst or the newest.
    cursors: [Option<Row>; 4],
    /// The row whose attempts alone are listed.
    pub scope: Option<Subject>,
    pub filter: String,
    pub is_typing: bool,
    pub is_failures_only: bool,
    pub is_paused: bool,
    /// The first line shown of the story, or of the page.
    pub scroll: usize,
    /// It shows until the next key.
    pub notice: Option<String>,
}

#[derive(Default)]
pub enum Mode {
    #[default]
    Panes,
    Story(Arc<Report>),
    Warnings,
    Help,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Pane {
    #[default]
    Services,
    Endpoints,
    Causes,
    Attempts,
}

/// What a key asks of the world outside the view.
pub enum Request {
    Save(Arc<Report>),
    SwitchRuleTrace,
    Quit,
}

impl Pane {
    pub const ALL: [Self; 4] = [Self::Services, Self::Endpoints, Self::Causes, Self::Attempts];

    pub fn name(self) -> &'static str {
        ["Services", "Endpoints", "Causes", "Attempts"][self as usize]
    }
}

impl View {
    pub fn cursor(&self, pane: Pane) -> Option<&Row> {
        self.cursors[pane as usize].as_ref()
    }

    /// Only drawing finds out how far a text can scroll.
    pub fn limit_scroll(&mut self, reach: usize) {
        self.scroll = self.scroll.min(reach);
    }

    pub fn press(&mut self, key: KeyEvent, scene: &Scene) -> Option<Request> {
        self.notice = None;
        if self.is_typing && self.edit_filter(key) {
            return None;
        }
        match keys::action(key)? {
            Action::Move(rows) if matches!(self.mode, Mode::Panes) => self.select(rows, scene),
            Action::Move(lines) | Action::Scroll(lines) => self.scroll = self.scroll.saturating_add_signed(lines),
            Action::Cycle(panes) => self.focus_on(Pane::ALL[(self.focus as isize + panes).rem_euclid(4) as usize]),
            Action::Focus(pane) => self.focus_on(pane),
            Action::Open if !matches!(self.mode, Mode::Panes) => self.enter(Mode::Panes),
            Action::Open if self.focus != Pane::Attempts => self.list_attempts(scene),
            Action::Open | Action::Story => self.toggle(Mode::Story(scene.told.clone()?)),
            Action::Warnings => self.toggle(Mode::Warnings),
            Action::Help => self.toggle(Mode::Help),
            Action::Back => self.go_back(),
            Action::Filter => {
                self.enter(Mode::Panes);
                self.is_typing = true;
            }
            Action::FailuresOnly => self.is_failures_only ^= true,
            Action::Pause => self.is_paused ^= true,
            Action::Save if scene.told.is_none() => self.notice = Some("There is no attempt to save".into()),
            Action::Save => return scene.told.clone().map(Request::Save),
            Action::TraceRules => return Some(Request::SwitchRuleTrace),
            Action::Quit => return Some(Request::Quit),
        }
        None
    }

    /// Returns whether the key was one for the filter.
    fn edit_filter(&mut self, key: KeyEvent) -> bool {
        match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
            (KeyCode::Enter, _) => self.is_typing = false,
            (KeyCode::Esc, _) => (self.is_typing, self.filter) = (false, String::new()),
            (KeyCode::Char('u'), true) => self.filter.clear(),
            (KeyCode::Backspace, _) | (KeyCode::Char('h'), true) => _ = self.filter.pop(),
            (KeyCode::Char(letter), false) => self.filter.extend((self.filter.len() < MAX_FILTER).then_some(letter)),
            _ => return false,
        }
        self.cursors[Pane::Attempts as usize] = None;
        true
    }

    fn select(&mut self, rows: isize, scene: &Scene) {
        let list = scene.list(self.focus);
        // Going up past the top row means following it.
        let index = list.selected.checked_add_signed(rows);
        self.cursors[self.focus as usize] = index.and_then(|index| list.rows.get(index).or(list.rows.last())).cloned();
        self.scroll = 0;
    }

    fn list_attempts(&mut self, scene: &Scene) {
        if let Some(row) = scene.list(self.focus).row() {
            self.scope = Some(row.subject.clone());
            self.cursors[Pane::Attempts as usize] = None;
            self.focus_on(Pane::Attempts);
        }
    }

    fn go_back(&mut self) {
        if !matches!(self.mode, Mode::Panes) {
            return self.enter(Mode::Panes);
        }
        match self.scope.take() {
            Some(Subject::Endpoint(..)) => self.focus_on(Pane::Endpoints),
            Some(Subject::Cause(_)) => self.focus_on(Pane::Causes),
            Some(_) => self.focus_on(Pane::Services),
            None => self.filter.clear(),
        }
    }

    fn focus_on(&mut self, pane: Pane) {
        self.focus = pane;
        self.enter(Mode::Panes);
    }

    fn toggle(&mut self, mode: Mode) {
        let is_there = std::mem::discriminant(&self.mode) == std::mem::discriminant(&mode);
        self.enter(if is_there { Mode::Panes } else { mode });
    }

    fn enter(&mut self, mode: Mode) {
        (self.mode, self.scroll) = (mode, 0);
    }
}
