//! Writes a recording from a thread of its own, so that a slow or full disk never holds up tracing.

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

use super::encoder::Encoder;
use crate::{
    engine::{Input, Start},
    report::{Loss, StatusEvent},
    time::Moment,
};

/// How many bytes may wait for the disk: those of a few thousand attempts.
const BACKLOG: usize = 16 << 20;
/// At the end, how long the disk may take nothing before the rest is given up.
const DISK_PATIENCE: Duration = Duration::from_secs(5);

pub struct Recorder {
    path: PathBuf,
    /// Whether this process made the file and has put nothing in it.
    is_unused: bool,
    encoder: Encoder,
    backlog: usize,
    chunks: Option<Sender<Vec<u8>>>,
    disk: Arc<Disk>,
    /// Disconnects when the thread ends.
    writer: Receiver<()>,
    last_tick: Moment,
    gap: Option<Gap>,
    has_failed: bool,
    unrecorded: u64,
}

#[derive(Default)]
struct Disk {
    waiting: AtomicUsize,
    error: OnceLock<io::Error>,
}

/// A time in which the disk was too far behind for anything to be recorded.
struct Gap {
    from: Moment,
    to: Moment,
    loss: Loss,
}

impl Recorder {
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
        let mut recorder = Self::new(path, file, BACKLOG)?;
        recorder.is_unused = !is_stream;
        Ok(recorder)
    }

    pub(super) fn new(path: &Path, mut file: impl Write + Send + 'static, backlog: usize) -> Result<Self> {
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
        Ok(Self {
            path: path.into(),
            is_unused: false,
            encoder: Encoder::default(),
            backlog,
            chunks: Some(chunks),
            disk,
            writer,
            last_tick: Moment::default(),
            gap: None,
            has_failed: false,
            unrecorded: 0,
        })
    }

    pub fn begin(&mut self, start: &Start) {
        (self.is_unused, self.last_tick) = (false, start.clock.moment);
        self.encoder.begin(start);
        self.hand_over();
    }

    /// Never waits. Returns what the user must be told, if the recording has just begun to suffer.
    pub fn record(&mut self, input: &Input) -> Option<StatusEvent> {
        if let Some(error) = self.disk.error.get() {
            self.unrecorded += u64::from(matches!(input, Input::Sighting(_) | Input::Hit(_)));
            let reason = || format!("cannot write {}: {error}. Tracing goes on unrecorded", self.path.display());
            let is_news = !std::mem::replace(&mut self.has_failed, true);
            return is_news.then(|| StatusEvent::RecordingLost { reason: reason(), observations: None });
        }
        let waiting = self.disk.waiting.load(Relaxed) + self.encoder.bytes.len();
        let mut news = None;
        if self.gap.is_none() && waiting > self.backlog {
            self.hand_over();
            self.gap = Some(Gap { from: self.last_tick, to: self.last_tick, loss: Loss::default() });
            let reason = format!("{} is written too slowly, so it will have a gap", self.path.display());
            news = Some(StatusEvent::RecordingLost { reason, observations: None });
        }
        match (input, &mut self.gap) {
            (Input::Tick(now), Some(gap)) if waiting > self.backlog / 2 => gap.to = gap.to.max(*now),
            (Input::Tick(now), _) => {
                self.end_gap();
                self.last_tick = *now;
                self.encoder.add(input);
                self.hand_over();
            }
            (Input::Sighting(sighting), Some(gap)) => {
                (gap.to, gap.loss.events) = (gap.to.max(sighting.time), gap.loss.events + 1);
                self.unrecorded += 1;
            }
            (Input::Hit(_), Some(gap)) => {
                gap.loss.rule_traces = gap.loss.rule_traces.max(1);
                self.unrecorded += 1;
            }
            (Input::Lost { loss, from, to }, Some(gap)) => {
                (gap.from, gap.to) = (gap.from.min(*from), gap.to.max(*to));
                gap.loss += *loss;
            }
            (Input::Fact(_), Some(_)) => {}
            // The other inputs are rare and small, and a replay would be wrong without them.
            _ => self.encoder.add(input),
        }
        news
    }

    /// Waits for the disk. Fails with the last word on a recording that is not whole.
    pub fn finish(mut self) -> Result<(), StatusEvent> {
        self.end_gap();
        self.encoder.end();
        self.hand_over();
        self.chunks = None;
        let mut waiting = self.disk.waiting.load(Relaxed);
        let has_stalled = loop {
            if self.writer.recv_timeout(DISK_PATIENCE) != Err(RecvTimeoutError::Timeout) {
                break false;
            }
            if std::mem::replace(&mut waiting, self.disk.waiting.load(Relaxed)) == waiting {
                break true;
            }
        };
        let path = self.path.display();
        let reason = match self.disk.error.get() {
            Some(error) => format!("{path} is cut short: {error}"),
            None if has_stalled => format!("{path} is cut short: writing it has stalled"),
            None if self.unrecorded > 0 => format!("{path} has gaps, since it was written too slowly"),
            None => return Ok(()),
        };
        Err(StatusEvent::RecordingLost { reason, observations: Some(self.unrecorded) })
    }

    /// A replay is told of the gap as of any loss, so that it blames no attempt for what is missing.
    fn end_gap(&mut self) {
        if let Some(Gap { from, to, loss }) = self.gap.take() {
            self.encoder.add(&Input::Lost { loss, from, to });
        }
    }

    fn hand_over(&mut self) {
        if let Some(chunks) = self.chunks.as_ref().filter(|_| !self.encoder.bytes.is_empty()) {
            self.disk.waiting.fetch_add(self.encoder.bytes.len(), Relaxed);
            // The thread goes only after an error, which it leaves in `disk`.
            let _ = chunks.send(std::mem::take(&mut self.encoder.bytes));
        }
    }
}

impl Drop for Recorder {
    /// A watch that could not start must not leave a file that makes the next try fail.
    fn drop(&mut self) {
        if self.is_unused {
            let _ = fs::remove_file(&self.path);
        }
    }
}
