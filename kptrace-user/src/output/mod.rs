//! The outputs. Each shows records and decides nothing.

mod feed;
mod json;
pub mod story;
mod text;
mod tui;

use std::{
    io::{self, BufWriter, IsTerminal, Write},
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use anyhow::{Context, Result};
pub use feed::{Feed, Gate};
pub use json::{SCHEMA, write_line as write_json};

use crate::report::{Record, StatusEvent};

const IDLE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// The interactive view, which is the default on a terminal
    Tui,
    /// A line for each attempt that worked, and the whole story of each that failed
    Text,
    /// One object a line
    Json,
}

/// An output that is a stream of bytes.
trait Stream {
    fn write(&mut self, record: &Record, out: &mut dyn Write) -> io::Result<()>;

    /// No record has come for a while.
    fn idle(&mut self, _out: &mut dyn Write) -> io::Result<()> {
        Ok(())
    }
}

impl Format {
    pub fn default_here() -> Self {
        if io::stdout().is_terminal() { Self::Tui } else { Self::Text }
    }

    /// Shows records until there are no more, or nobody is looking.
    pub fn show(self, records: &Receiver<Record>) -> Result<()> {
        match self {
            Self::Tui => tui::show(records, false),
            Self::Text => write_stream(text::Text::new(story::Look::for_stdout()), records),
            Self::Json => write_stream(json::Json, records),
        }
    }
}

fn write_stream(mut stream: impl Stream, records: &Receiver<Record>) -> Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let mut write_all = || loop {
        match records.recv_timeout(IDLE) {
            Ok(first) => {
                for record in [first].into_iter().chain(records.try_iter()) {
                    stream.write(&record, &mut out)?;
                    if let Record::Status(status) = &record {
                        out.flush()?;
                        announce(&status.event);
                    }
                }
            }
            Err(RecvTimeoutError::Timeout) => stream.idle(&mut out)?,
            Err(RecvTimeoutError::Disconnected) => return stream.idle(&mut out).and_then(|()| out.flush()),
        }
        out.flush()?;
    };
    ignore_closed_pipe(write_all())
}

/// A reader such as `head` leaves when it has enough, which is no failure.
pub fn ignore_closed_pipe(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the output"),
    }
}

/// Says on stderr what a status means.
fn announce(event: &StatusEvent) {
    let say = crate::logging::say;
    match event {
        StatusEvent::Start(setup) => say(&format!(
            "watching TCP handshakes to {} ({}); Services come from {}",
            setup.selection,
            setup.evidence(),
            setup.services
        )),
        StatusEvent::ApiLost { reason } => log::warn!("{reason}"),
        StatusEvent::ApiBack => say("the API server answers; Services come from it"),
        StatusEvent::Lost { lost } => log::warn!("lost {lost}"),
        StatusEvent::Silence { summary, hints } => say(&format!("{summary}. {}", hints.join(" "))),
        StatusEvent::End { attempts: 0, .. } => {}
        StatusEvent::End { attempts, failures, .. } if io::stderr().is_terminal() => {
            say(&format!("{}, {failures} with a fault", crate::text::count(*attempts as usize, "attempt")));
        }
        StatusEvent::End { .. } => {}
    }
}
