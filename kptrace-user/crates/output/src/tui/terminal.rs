//! Borrows the terminal, and gives it back when kptrace is stopped and however it ends.

use std::{
    env,
    io::{self, IsTerminal, Write},
    panic,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, ensure};
use host::logging;
use ratatui::crossterm::{
    cursor, execute,
    terminal::{Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen, disable_raw_mode, enable_raw_mode},
};

use crate::job_control::Job;

/// It changes only under stdout's lock, so that no frame can follow the restoration.
static STATE: Mutex<State> = Mutex::new(State::Closed);

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    /// Nothing has been drawn since the screen was taken.
    Blank,
    Drawn,
    /// The shell has the terminal until kptrace is its foreground job again.
    Suspended,
    Closed,
}

/// The alternate screen in raw mode, until this is dropped or any thread panics.
pub struct Screen(());

pub fn require() -> Result<()> {
    const INSTEAD: &str = "use --output text or --output json";
    ensure!(io::stdout().is_terminal(), "the TUI needs a terminal, and stdout is not one: {INSTEAD}");
    ensure!(env::var_os("TERM").is_none_or(|term| term != "dumb"), "the TUI cannot draw with TERM=dumb: {INSTEAD}");
    ensure!(Job::current() != Job::Background, "the TUI cannot run as a background job: {INSTEAD}");
    Ok(())
}

impl Screen {
    pub fn open() -> Result<Self> {
        let report_panic = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            close();
            report_panic(panic);
        }));
        let screen = Self(());
        logging::hold();
        set_state(State::Suspended);
        screen.resume()?;
        Ok(screen)
    }

    pub fn suspend(&self) {
        give_back(State::Suspended);
    }

    /// Takes the terminal, if it is suspended and free.
    pub fn resume(&self) -> Result<()> {
        if state() != State::Suspended || Job::current() == Job::Background {
            return Ok(());
        }
        let mut out = io::stdout().lock();
        // After a SIGSTOP the library still takes the terminal to be raw, though the shell has reset it.
        let raw = disable_raw_mode().and_then(|()| enable_raw_mode());
        raw.context("the TUI cannot read keys from a terminal: use --output text")?;
        set_state(State::Blank);
        execute!(out, EnterAlternateScreen, Clear(ClearType::All), cursor::Hide).context("cannot use the terminal")
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        close();
    }
}

pub fn state() -> State {
    *STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn set_state(next: State) -> State {
    std::mem::replace(&mut STATE.lock().unwrap_or_else(PoisonError::into_inner), next)
}

/// Runs `draw` if the screen is kptrace's, and tells it whether the screen is blank.
pub fn if_open<T>(draw: impl FnOnce(bool) -> T) -> Option<T> {
    let _out = io::stdout().lock();
    matches!(state(), State::Blank | State::Drawn).then(|| draw(set_state(State::Drawn) == State::Blank))
}

fn close() {
    give_back(State::Closed);
    logging::release();
}

fn give_back(next: State) {
    let mut out = io::stdout().lock();
    if state() != State::Closed && set_state(next) != State::Suspended {
        restore(&mut out);
    }
}

/// These fail only on a terminal that has gone away.
fn restore(out: &mut impl Write) {
    // After a resize, tmux would reflow the last frame into the scrollback unless it is cleared.
    let _ = execute!(out, Clear(ClearType::All), LeaveAlternateScreen, cursor::Show);
    // In the background, the modes are the shell's by now.
    if Job::current() != Job::Background {
        let _ = disable_raw_mode();
    }
}
