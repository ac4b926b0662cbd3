//! Lets the first process of a short-lived pod end once no agent has run in it for a while. The agents share a lock on
//! the program's own file, which the kernel frees however they end.

use std::{env, fs::File, io, time::Duration};

use tokio::time::{Instant, sleep};

/// An agent waits half a minute for a client that has vanished, so the pod ends within two minutes of that.
const IDLE: Duration = Duration::from_secs(60);
/// The client may still be sending the program to other nodes.
const BEFORE_FIRST: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(100);

pub fn hold() -> io::Result<File> {
    let program = File::open(env::current_exe()?)?;
    program.lock_shared().map(|()| program)
}

pub async fn wait() -> io::Result<()> {
    let (program, mut end) = (File::open(env::current_exe()?)?, Instant::now() + BEFORE_FIRST);
    while Instant::now() < end {
        match program.try_lock() {
            Ok(()) => program.unlock()?,
            Err(_) => end = Instant::now() + IDLE,
        }
        sleep(POLL).await;
    }
    Ok(())
}
