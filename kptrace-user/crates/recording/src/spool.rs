//! Writes a file from a thread of its own, so that a slow or full disk never holds up tracing.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::{FileTypeExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use model::report::StatusEvent;

/// How many bytes a writer should let wait for the disk: those of a few thousand attempts.
pub const BACKLOG: usize = 16 << 20;
/// At the end, how long the disk may take nothing before the rest is given up.
const DISK_PATIENCE: Duration = Duration::from_secs(5);

pub struct Spool {
    path: PathBuf,
    /// Whether this process made the file and has put nothing in it.
    is_unused: bool,
    chunks: Option<Sender<Vec<u8>>>,
    disk: Arc<Disk>,
    /// Disconnects when the thread ends.
    writer: Receiver<()>,
    has_told_failure: bool,
}

#[derive(Default)]
struct Disk {
    waiting: AtomicUsize,
    error: OnceLock<io::Error>,
}

impl Spool {
    pub fn create(path: &Path) -> Result<Self> {
        ensure!(path != Path::new("-"), "--write needs a file, since standard output carries the reports");
        // A pipe, as in `--write >(zstd > FILE)`, has nothing to overwrite.
        let is_stream = fs::metadata(path).is_ok_and(|it| it.file_type().is_fifo() || it.file_type().is_char_device());
        let file = match File::options().write(true).create_new(!is_stream).mode(0o600).open(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                bail!("{} already exists; remove it, or record to another name", path.display())
            }
            opened => opened.with_context(|| format!("cannot create {}", path.display()))?,
        };
        let mut spool = Self::new(path, file)?;
        spool.is_unused = !is_stream;
        Ok(spool)
    }

    pub fn new(path: &Path, mut file: impl Write + Send + 'static) -> Result<Self> {
        let ((chunks, queue), (is_alive, writer)) = (mpsc::channel::<Vec<u8>>(), mpsc::channel());
        let disk = Arc::new(Disk::default());
        let shared = disk.clone();
        thread::Builder::new().name("recorder".into()).spawn(move || {
            let _is_alive = is_alive;
            let written = queue.iter().try_for_each(|chunk| {
                file.write_all(&chunk).map(|()| _ = shared.waiting.fetch_sub(chunk.len(), Relaxed))
            });
            if let Err(error) = written {
                shared.error.get_or_init(|| error);
            }
        })?;
        Ok(Self { path: path.into(), is_unused: false, chunks: Some(chunks), disk, writer, has_told_failure: false })
    }

    /// Never waits.
    pub fn write(&mut self, bytes: Vec<u8>) {
        if let Some(chunks) = self.chunks.as_ref().filter(|_| !bytes.is_empty()) {
            self.is_unused = false;
            self.disk.waiting.fetch_add(bytes.len(), Relaxed);
            // The thread goes only after an error, which it leaves in `disk`.
            let _ = chunks.send(bytes);
        }
    }

    /// How many bytes the disk has yet to take.
    pub fn waiting(&self) -> usize {
        self.disk.waiting.load(Relaxed)
    }

    pub fn has_failed(&self) -> bool {
        self.disk.error.get().is_some()
    }

    /// What the user must be told of a failure, once.
    pub fn new_failure(&mut self) -> Option<StatusEvent> {
        let error = self.disk.error.get().filter(|_| !self.has_told_failure)?;
        self.has_told_failure = true;
        let reason = format!("cannot write {}: {error}. Tracing goes on unrecorded", self.path.display());
        Some(StatusEvent::RecordingLost { reason, observations: None })
    }

    pub fn gap_warning(&self) -> StatusEvent {
        let reason = format!("{} is written too slowly, so it will have a gap", self.path.display());
        StatusEvent::RecordingLost { reason, observations: None }
    }

    /// Waits for the disk. Fails with the last word on a recording that is not whole.
    pub fn finish(mut self, unrecorded: u64) -> Result<(), StatusEvent> {
        self.chunks = None;
        let mut waiting = self.waiting();
        let has_stalled = loop {
            if self.writer.recv_timeout(DISK_PATIENCE) != Err(RecvTimeoutError::Timeout) {
                break false;
            }
            if std::mem::replace(&mut waiting, self.waiting()) == waiting {
                break true;
            }
        };
        let path = self.path.display();
        let reason = match self.disk.error.get() {
            Some(error) => format!("{path} is cut short: {error}"),
            None if has_stalled => format!("{path} is cut short: writing it has stalled"),
            None if unrecorded > 0 => format!("{path} has gaps, since it was written too slowly"),
            None => return Ok(()),
        };
        Err(StatusEvent::RecordingLost { reason, observations: Some(unrecorded) })
    }
}

impl Drop for Spool {
    /// A watch that could not start must not leave a file that makes the next try fail.
    fn drop(&mut self) {
        if self.is_unused {
            let _ = fs::remove_file(&self.path);
        }
    }
}
