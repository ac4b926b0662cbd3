//! Records and keys in, screens out.

mod counting;
mod keys;
mod records;
mod screens;
mod ticket;

use host::logging::Message;
use model::report::Record;
use ratatui::{
    Terminal,
    backend::TestBackend,
    buffer::Buffer,
    crossterm::event::{KeyCode, KeyEvent},
};

use super::{
    scene::Scene,
    view::{Request, View},
    widgets,
};
use crate::stats::{Snapshot, Stats};

/// The TUI without its terminal, at a fixed time.
struct Bench {
    stats: Stats,
    view: View,
    messages: Vec<Message>,
}

impl Bench {
    fn live(records: impl IntoIterator<Item = Record>) -> Self {
        Self::new(false, records)
    }

    fn new(is_replay: bool, records: impl IntoIterator<Item = Record>) -> Self {
        let mut bench = Self { stats: Stats::new(is_replay), view: View::default(), messages: Vec::new() };
        bench.stats.is_complete = is_replay;
        bench.add([records::start()].into_iter().chain(records));
        bench
    }

    fn add(&mut self, records: impl IntoIterator<Item = Record>) {
        records.into_iter().for_each(|record| self.stats.add(record));
    }

    fn snapshot(&self) -> Snapshot {
        self.stats.snapshot(records::at(60))
    }

    fn scene(&self) -> Scene {
        Scene::new(&self.snapshot(), &self.view)
    }

    /// A newline is Enter, and an escape is Esc. Returns what the last key asked for.
    fn press(&mut self, keys: &str) -> Option<Request> {
        let mut request = None;
        for key in keys.chars() {
            let code = match key {
                '\n' => KeyCode::Enter,
                '\x1b' => KeyCode::Esc,
                letter => KeyCode::Char(letter),
            };
            request = self.view.press(KeyEvent::from(code), &self.scene());
        }
        request
    }

    fn buffer(&self, (width, height): (u16, u16), has_colour: bool) -> Buffer {
        let (snapshot, scene) = (&self.snapshot(), &self.scene());
        let context = widgets::Context { snapshot, scene, view: &self.view, messages: &self.messages };
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| _ = widgets::draw(frame, context, has_colour)).unwrap().buffer.clone()
    }

    fn screen(&self, size: (u16, u16)) -> String {
        let buffer = self.buffer(size, true);
        let lines = buffer.content.chunks(size.0.into()).map(|cells| cells.iter().map(|cell| cell.symbol()).collect());
        lines.map(|line: String| format!("{}\n", line.trim_end())).collect()
    }
}
