//! Everything that is not data: it goes to stderr, one safe line at a time.

use std::io::Write;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::text;

struct Logger;

/// `verbosity` counts the `-v`s.
pub fn init(verbosity: u8) {
    log::set_max_level([LevelFilter::Warn, LevelFilter::Info, LevelFilter::Debug][usize::from(verbosity.min(2))]);
    // This fails only if a program that embeds kptrace has a logger already.
    let _ = log::set_logger(&Logger);
}

pub fn say(message: &str) {
    let line = format!("kptrace: {}\n", text::printable(message));
    // If stderr is closed there is nowhere left to complain.
    let _ = std::io::stderr().write_all(line.as_bytes());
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
            Level::Error | Level::Warn => say(&format!("warning: {}", record.args())),
            _ => record.args().to_string().lines().for_each(say),
        }
    }

    fn flush(&self) {}
}
