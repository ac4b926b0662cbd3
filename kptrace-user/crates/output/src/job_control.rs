//! The terminal's job control, which stops a background job that uses the terminal. A stopped
//! kptrace would stay attached, and could not obey SIGTERM.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Read},
    os::unix::fs::{FileTypeExt, OpenOptionsExt},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    Foreground,
    Background,
    /// The process has no controlling terminal.
    Detached,
}

impl Job {
    /// The kernel refuses a background job even a read of no bytes. Comparing process groups would
    /// not do, since inside `nsenter --pid` they all read as 0.
    pub fn current() -> Self {
        never_stop_for_the_terminal();
        let Ok(mut terminal) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/tty") else {
            return Self::Detached;
        };
        match terminal.read(&mut []) {
            Err(error) if error.raw_os_error() == Some(libc::EIO) => Self::Background,
            _ => Self::Foreground,
        }
    }
}

/// A script has no job control. It shows that a command runs behind `&` by giving it `/dev/null` to read.
pub fn is_foreground_job() -> bool {
    let is_device = fs::metadata("/dev/stdin").is_ok_and(|stdin| stdin.file_type().is_char_device());
    Job::current() == Job::Foreground && (io::stdin().is_terminal() || !is_device)
}

/// From the background, a read then fails and a write goes through.
pub fn never_stop_for_the_terminal() {
    for signal in [libc::SIGTTIN, libc::SIGTTOU] {
        // SAFETY: Ignoring a signal runs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}
