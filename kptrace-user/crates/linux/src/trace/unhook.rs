//! Removes kptrace's netfilter hooks without dropping a packet.
//!
//! When any hook is unregistered, the kernel drops every packet that waits in an NFQUEUE of that
//! namespace. A hook goes when its last descriptor is closed. So while a program reads a queue, the
//! descriptors go to a helper process, which closes them once the queues are idle. kptrace itself can
//! then end at any time, even by `kill -9`.

use std::{
    fs::File,
    io::{self, IoSlice, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Command, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use model::text;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::node::nfqueue::{self, Queue};

/// The hidden command that runs [`wait_and_close`].
pub const HELPER_COMMAND: &str = "remove-hooks-when-idle";

/// A queue that is merely empty may get a packet while the hooks are being removed.
const IDLE: Duration = Duration::from_millis(300);
/// How long kptrace waits for its helpers before it ends without them.
const PATIENCE: Duration = Duration::from_secs(2);

/// Dropping this waits briefly for the helpers that still run.
#[derive(Default)]
pub struct Unhooker(Vec<Helper>);

struct Helper {
    pid: u32,
    /// Disconnects when it has ended.
    running: Receiver<()>,
}

impl Unhooker {
    /// Never waits.
    pub fn remove(&mut self, hooks: Vec<OwnedFd>) {
        self.0.retain(|helper| helper.runs_after(Duration::ZERO));
        if hooks.is_empty() || nfqueue::read().is_empty() {
            return;
        }
        match Helper::start(&hooks) {
            Ok(helper) => self.0.push(helper),
            Err(error) => {
                log::warn!("cannot start a process to wait for the NFQUEUEs: {error}");
                warn_of_drops(nfqueue::read().iter().map(|queue| queue.waiting).sum());
            }
        }
    }
}

impl Drop for Unhooker {
    fn drop(&mut self) {
        let deadline = host::now() + PATIENCE;
        for Helper { pid, .. } in self.0.iter().filter(|helper| helper.runs_after(deadline.since(host::now()))) {
            log::warn!(
                "an NFQUEUE is busy, and removing a netfilter hook would drop its packets. Process {pid} keeps \
                 kptrace's hooks, which accept everything, and ends when the queue is idle. `kill {pid}` ends it at once"
            );
        }
    }
}

impl Helper {
    /// The descriptors wait unread in the socket that is its stdin, and are closed with that.
    fn start(hooks: &[OwnedFd]) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let hooks: Vec<_> = hooks.iter().map(AsFd::as_fd).collect();
        let rights = SendAncillaryMessage::ScmRights(&hooks);
        let mut space = vec![MaybeUninit::uninit(); rights.size()];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(rights);
        sendmsg(ours, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;

        // In a group of its own it gets none of the signals that end kptrace.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("kptrace").arg(HELPER_COMMAND).current_dir("/").process_group(0);
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (pid, (is_running, running)) = (child.id(), mpsc::channel());
        thread::Builder::new().name("unhook".into()).spawn(move || {
            let _is_running = is_running;
            let said = child.wait_with_output().map(|output| output.stdout).unwrap_or_default();
            warn_of_drops(String::from_utf8_lossy(&said).parse().unwrap_or(0));
        })?;
        Ok(Self { pid, running })
    }

    fn runs_after(&self, wait: Duration) -> bool {
        self.running.recv_timeout(wait) == Err(RecvTimeoutError::Timeout)
    }
}

fn warn_of_drops(packets: u32) {
    if packets > 0 {
        let packets = text::count(packets as usize, "packet");
        log::warn!("removing kptrace's netfilter hooks may have dropped {packets} from an NFQUEUE");
    }
}

/// The helper's work. It prints how many packets were queued in the moment of closing.
pub fn wait_and_close() -> io::Result<()> {
    rustix::thread::set_name(c"kptrace")?;
    let (nothing, mut before) = (File::open("/dev/null")?, nfqueue::read());
    while !before.is_empty() {
        thread::sleep(IDLE);
        let now = nfqueue::read();
        if now == before && now.iter().all(|queue| queue.waiting == 0) {
            break;
        }
        before = now;
    }
    rustix::stdio::dup2_stdin(nothing)?;
    let queued_since = |queue: &Queue| {
        let earlier = before.iter().find(|earlier| earlier.number == queue.number);
        queue.last_id.saturating_sub(earlier.map_or(0, |earlier| earlier.last_id))
    };
    write!(io::stdout(), "{}", nfqueue::read().iter().map(queued_since).sum::<u32>())
}
