//! Borrows the terminal, and gives it back however kptrace ends.

use std::{
    env,
    io::{self, IsTerminal},
    panic,
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result, ensure};
use ratatui::crossterm::{
    cursor, execute,
    terminal::{Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen, disable_raw_mode, enable_raw_mode},
};

use crate::logging;

/// It changes only under stdout's lock, so that no frame can follow the restoration.
static IS_OPEN: AtomicBool = AtomicBool::new(false);

/// The alternate screen in raw mode, until this is dropped or any thread panics.
pub struct Screen(());

pub fn require() -> Result<()> {
    const INSTEAD: &str = "use --output text or --output json";
    ensure!(io::stdout().is_terminal(), "the TUI needs a terminal, and stdout is not one: {INSTEAD}");
    ensure!(env::var_os("TERM").is_none_or(|term| term != "dumb"), "the TUI cannot draw with TERM=dumb: {INSTEAD}");
    Ok(())
}

impl Screen {
    pub fn open() -> Result<Self> {
        let report_panic = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            restore();
            report_panic(panic);
        }));
        let mut out = io::stdout().lock();
        enable_raw_mode().context("the TUI cannot read keys from a terminal: use --output text")?;
        logging::hold();
        IS_OPEN.store(true, Ordering::SeqCst);
        let screen = Self(());
        execute!(out, EnterAlternateScreen, cursor::Hide).context("cannot use the terminal")?;
        Ok(screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore();
    }
}

pub fn is_open() -> bool {
    IS_OPEN.load(Ordering::SeqCst)
}

/// Runs `draw` unless the terminal has been given back.
pub fn if_open<T>(draw: impl FnOnce() -> T) -> Option<T> {
    let _out = io::stdout().lock();
    is_open().then(draw)
}

fn restore() {
    let mut out = io::stdout().lock();
    if IS_OPEN.swap(false, Ordering::SeqCst) {
        // After a resize, tmux would reflow the last frame into the scrollback unless it is cleared.
        // These fail only on a terminal that has gone away.
        let _ = execute!(out, Clear(ClearType::All), LeaveAlternateScreen, cursor::Show);
        let _ = disable_raw_mode();
        logging::release();
    }
}
