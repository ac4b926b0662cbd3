//! Writes a file from a thread of its own, so that a slow or full disk never holds up tracing.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::Instant,
};

use anyhow::Result;
use model::report::StatusEvent;

use crate::file::{self, DISK_PATIENCE, FLUSH_INTERVAL, Sink, Unused};

/// How many bytes a writer should let wait for the disk: those of a few thousand attempts.
pub const BACKLOG: usize = 16 << 20;

pub struct Spool {
    path: PathBuf,
    unused: Unused,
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
        let (file, unused) = file::create(path)?;
        Ok(Self { unused, ..Self::new(path, file)? })
    }

    pub fn new(path: &Path, file: impl Write + Send + 'static) -> Result<Self> {
        let ((chunks, queue), (is_alive, writer)) = (mpsc::channel::<Vec<u8>>(), mpsc::channel());
        let disk = Arc::new(Disk::default());
        let (shared, sink) = (disk.clone(), Sink::new(path, file)?);
        thread::Builder::new().name("recorder".into()).spawn(move || {
            let _is_alive = is_alive;
            if let Err(error) = write_all(&queue, sink, &shared.waiting) {
                shared.error.get_or_init(|| error);
            }
        })?;
        Ok(Self {
            path: path.into(),
            unused: Unused::default(),
            chunks: Some(chunks),
            disk,
            writer,
            has_told_failure: false,
        })
    }

    /// Never waits.
    pub fn write(&mut self, bytes: Vec<u8>) {
        if let Some(chunks) = self.chunks.as_ref().filter(|_| !bytes.is_empty()) {
            self.unused.keep();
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

fn write_all(queue: &Receiver<Vec<u8>>, mut sink: Sink<impl Write>, waiting: &AtomicUsize) -> io::Result<()> {
    let mut flushed = Instant::now();
    loop {
        match queue.recv_timeout(FLUSH_INTERVAL.saturating_sub(flushed.elapsed())) {
            Ok(chunk) => {
                sink.writer().write_all(&chunk)?;
                waiting.fetch_sub(chunk.len(), Relaxed);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return sink.finish().map(drop),
        }
        if flushed.elapsed() >= FLUSH_INTERVAL {
            sink.writer().flush()?;
            flushed = Instant::now();
        }
    }
}
