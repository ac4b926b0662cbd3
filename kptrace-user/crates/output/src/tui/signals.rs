//! The signals whose default action would leave the terminal raw.

use std::io;

use signal_hook::{
    consts::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP},
    iterator,
    low_level::emulate_default_handler,
};

use super::terminal::Screen;

pub struct Signals(iterator::Signals);

impl Signals {
    /// A live view leaves those that end it to the tracer, which still has the open attempts to report.
    pub fn catch(is_replay: bool) -> io::Result<Self> {
        let ending = [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().filter(|_| is_replay);
        iterator::Signals::new(ending.chain([SIGTSTP, SIGCONT])).map(Self)
    }

    /// Acts on those that have come. Returns whether the view must close.
    pub fn obey(&mut self, screen: &Screen) -> io::Result<bool> {
        for signal in self.0.pending() {
            match signal {
                SIGTSTP => {
                    screen.suspend();
                    emulate_default_handler(SIGTSTP)?;
                }
                // SIGSTOP cannot be caught, so only now does it show that the shell has had the terminal.
                SIGCONT => screen.suspend(),
                _ => return Ok(true),
            }
        }
        Ok(false)
    }
}
