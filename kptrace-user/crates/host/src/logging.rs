//! Everything that is not data: it goes to stderr, one safe line at a time, or waits while a
//! full-screen view has the terminal.

use std::{
    collections::VecDeque,
    io::{self, IsTerminal, Write},
    sync::{Mutex, MutexGuard, PoisonError},
};

use log::{Level, LevelFilter, Log, Metadata, Record};
use model::text;

const MAX_MESSAGES: usize = 200;

static HISTORY: Mutex<History> = Mutex::new(History::new());

struct Logger;

/// Something that was said, in words that are safe for a terminal.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub text: String,
    pub is_warning: bool,
    pub times: u64,
}

/// `verbosity` counts the `-v`s.
pub fn init(verbosity: u8) {
    log::set_max_level([LevelFilter::Warn, LevelFilter::Info, LevelFilter::Debug][usize::from(verbosity.min(2))]);
    // This fails only if a program that embeds kptrace has a logger already.
    let _ = log::set_logger(&Logger);
}

pub fn say(message: &str) {
    tell(message, false);
}

/// Keeps messages off the terminal until [`release`]. A stderr that is a file still gets them at once.
pub fn hold() {
    history().is_holding = io::stderr().is_terminal();
}

/// Prints what was held back.
pub fn release() {
    history().release(&mut io::stderr());
}

/// The latest messages, oldest first, whether or not they have been printed.
pub fn messages() -> Vec<Message> {
    history().entries.iter().map(|entry| entry.message.clone()).collect()
}

fn tell(text: &str, is_warning: bool) {
    let message = Message { text: text::printable(text).into_owned(), is_warning, times: 1 };
    history().add(message, &mut io::stderr());
}

/// The panic hook releases the history, so poison must not stand in its way.
fn history() -> MutexGuard<'static, History> {
    HISTORY.lock().unwrap_or_else(PoisonError::into_inner)
}

struct History {
    entries: VecDeque<Entry>,
    is_holding: bool,
    /// Held messages for which there was no room.
    forgotten: u64,
}

struct Entry {
    message: Message,
    unprinted: u64,
}

impl History {
    const fn new() -> Self {
        Self { entries: VecDeque::new(), is_holding: false, forgotten: 0 }
    }

    fn add(&mut self, message: Message, out: &mut dyn Write) {
        if !self.is_holding {
            message.write(1, out);
        }
        let mut entry = Entry { message, unprinted: self.is_holding.into() };
        let repeated = self.entries.iter().position(|earlier| earlier.message.text == entry.message.text);
        if let Some(earlier) = repeated.and_then(|index| self.entries.remove(index)) {
            entry.message.times += earlier.message.times;
            entry.unprinted += earlier.unprinted;
        }
        if self.entries.len() == MAX_MESSAGES {
            // The chatter of `-v` must not push warnings out.
            let least = self.entries.iter().position(|entry| !entry.message.is_warning).unwrap_or(0);
            self.forgotten += self.entries.remove(least).map_or(0, |entry| entry.unprinted);
        }
        self.entries.push_back(entry);
    }

    fn release(&mut self, out: &mut dyn Write) {
        self.is_holding = false;
        if self.forgotten > 0 {
            let lost = text::count(std::mem::take(&mut self.forgotten) as usize, "earlier message");
            let text = format!("there was no room for {lost}; redirect stderr to a file to keep them all");
            Message { text, is_warning: true, times: 1 }.write(1, out);
        }
        for entry in self.entries.iter_mut().filter(|entry| entry.unprinted > 0) {
            entry.message.write(std::mem::take(&mut entry.unprinted), out);
        }
    }
}

impl Message {
    fn write(&self, times: u64, out: &mut dyn Write) {
        let kind = if self.is_warning { "warning: " } else { "" };
        let repeats = if times > 1 { format!(" ({times} times)") } else { String::new() };
        // If stderr is closed there is nowhere left to complain.
        let _ = out.write_all(format!("kptrace: {kind}{}{repeats}\n", self.text).as_bytes());
    }
}

impl Log for Logger {
    /// The Kubernetes client logs each failed request, of which kptrace's own warning says enough.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level() && metadata.target().starts_with("kptrace")
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        match record.level() {
            Level::Error | Level::Warn => tell(&record.args().to_string(), true),
            _ => record.args().to_string().lines().for_each(say),
        }
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(text: &str, is_warning: bool) -> Message {
        Message { text: text.into(), is_warning, times: 1 }
    }

    #[test]
    fn held_messages_wait_and_nothing_is_printed_twice() {
        let (mut history, mut out) = (History::new(), Vec::new());
        history.add(message("early", true), &mut out);
        history.is_holding = true;
        (0..3).for_each(|_| history.add(message("late", true), &mut out));
        assert_eq!(out, b"kptrace: warning: early\n");
        assert_eq!(history.entries.len(), 2);
        history.release(&mut out);
        history.release(&mut out);
        assert_eq!(out, b"kptrace: warning: early\nkptrace: warning: late (3 times)\n");
    }

    #[test]
    fn chatter_is_forgotten_before_a_warning_is() {
        let (mut history, mut out) = (History { is_holding: true, ..History::new() }, Vec::new());
        history.add(message("important", true), &mut out);
        (0..MAX_MESSAGES + 4).for_each(|number| history.add(message(&number.to_string(), false), &mut out));
        history.release(&mut out);
        let printed = String::from_utf8(out).unwrap();
        assert!(printed.contains("no room for 5 earlier messages") && printed.contains("warning: important"));
        assert_eq!(printed.lines().count(), MAX_MESSAGES + 1);
    }
}
