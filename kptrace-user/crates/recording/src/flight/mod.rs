//! The flight recorder. It keeps a watch's reports, or only its failures, and can stay within a size.

mod counts;
mod encoder;
pub mod pieces;
mod source;
#[cfg(test)]
mod tests;

use std::{
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{self, Receiver},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use jiff::Timestamp;
use model::report::{Loss, Record, Status, StatusEvent};

use self::{encoder::Encoder, pieces::Disk};
use crate::file::{DISK_PATIENCE, FLUSH_INTERVAL, Sink};

pub use source::FlightSource;

/// How often the thread that writes takes what has gathered.
const TURN: Duration = Duration::from_millis(100);
/// Past this many waiting records, further ones are counted as lost.
const MAX_WAITING: usize = 8192;
const CHUNK: usize = 16 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Keep {
    /// Every attempt
    #[default]
    All,
    /// Failures and slow attempts, with counts of the others
    Failures,
}

/// A file that is ready to be recorded to.
pub struct FlightRecorder {
    path: PathBuf,
    keep: Keep,
    disk: Disk,
}

/// A recorder at work.
pub struct Recording {
    path: PathBuf,
    queue: Arc<Mutex<Queue>>,
    writer: thread::Thread,
    outcome: Receiver<io::Result<()>>,
}

#[derive(Default)]
struct Queue {
    records: Vec<Record>,
    /// Since the last turn, and in all.
    lost: (u64, u64),
    is_over: bool,
}

impl FlightRecorder {
    /// With a `size_limit` in bytes, `path` only gives the pieces their names.
    pub fn create(path: &Path, keep: Keep, size_limit: Option<u64>) -> Result<Self> {
        Ok(Self { path: path.into(), keep, disk: Disk::create(path, size_limit)? })
    }

    /// `tell` is given what the user must know, as soon as it happens.
    pub fn start(self, is_of_cluster: bool, tell: impl Fn(StatusEvent) + Send + 'static) -> Result<Recording> {
        let (queue, (report, outcome)) = (Arc::<Mutex<Queue>>::default(), mpsc::channel());
        let (path, shared) = (self.path.clone(), queue.clone());
        let writer = thread::Builder::new().name("recorder".into()).spawn(move || {
            let path = self.path.clone();
            let written = self.write(&shared, is_of_cluster).inspect_err(|error| {
                let reason = format!("cannot write {}: {error}. Tracing goes on unrecorded", path.display());
                tell(StatusEvent::RecordingLost { reason, observations: None });
            });
            lock(&shared).is_over = true;
            let _ = report.send(written);
        })?;
        Ok(Recording { path, queue, writer: writer.thread().clone(), outcome })
    }

    fn write(self, queue: &Mutex<Queue>, is_of_cluster: bool) -> io::Result<()> {
        let mut encoder = Encoder::new(self.keep, host::name(), is_of_cluster, Timestamp::now());
        let (mut sink, mut flushed) = (Sink::new(&self.path, self.disk)?, Instant::now());
        loop {
            thread::park_timeout(TURN);
            let (records, lost, is_over) = lock(queue).take();
            let (now, event) =
                (Timestamp::now(), StatusEvent::Lost { lost: Loss { records: lost, ..Loss::default() } });
            let loss = (lost > 0).then(|| Record::Status(Status { time: now, node: host::name(), event }));
            for record in records.iter().chain(&loss) {
                if sink.file().is_full_with(encoder.bytes.len()) {
                    encoder.end(now);
                    hand_over(&mut encoder, &mut sink)?;
                    sink = Sink::new(&self.path, sink.finish()?.into_next_piece()?)?;
                    encoder.begin(now);
                }
                encoder.add(record);
                if encoder.bytes.len() >= CHUNK {
                    hand_over(&mut encoder, &mut sink)?;
                }
            }
            if is_over {
                encoder.end(now);
                hand_over(&mut encoder, &mut sink)?;
                return io::Write::flush(&mut sink.finish()?);
            }
            if flushed.elapsed() >= FLUSH_INTERVAL {
                flushed = Instant::now();
                encoder.add_counts(now);
                hand_over(&mut encoder, &mut sink)?;
                sink.writer().flush()?;
            }
        }
    }
}

fn hand_over(encoder: &mut Encoder, sink: &mut Sink<Disk>) -> io::Result<()> {
    sink.writer().write_all(&std::mem::take(&mut encoder.bytes))
}

impl Queue {
    fn take(&mut self) -> (Vec<Record>, u64, bool) {
        (std::mem::take(&mut self.records), std::mem::take(&mut self.lost.0), self.is_over)
    }
}

impl Recording {
    /// The way in for records. It never waits for the disk.
    pub fn input(&self) -> impl FnMut(&Record) + use<> {
        let queue = self.queue.clone();
        move |record| {
            let mut queue = lock(&queue);
            // A few statuses more can do no harm, and a piece needs each node's start.
            let room = MAX_WAITING + if matches!(record, Record::Status(_)) { 1024 } else { 0 };
            match queue.records.len() < room && !queue.is_over {
                true => queue.records.push(record.clone()),
                false => queue.lost = (queue.lost.0 + 1, queue.lost.1 + 1),
            }
        }
    }

    /// Waits for the disk. Fails with the last word on a recording that is not whole.
    pub fn finish(self) -> Result<(), StatusEvent> {
        lock(&self.queue).is_over = true;
        self.writer.unpark();
        let (outcome, path) = (self.outcome.recv_timeout(2 * DISK_PATIENCE), self.path.display());
        let reason = match (outcome, lock(&self.queue).lost.1) {
            (Ok(Ok(())), 0) => return Ok(()),
            (Ok(Ok(())), lost) => format!("{path} lacks {lost} records, since it was written too slowly"),
            (Ok(Err(error)), lost) => format!("{path} is cut short by at least {lost} records: {error}"),
            (Err(_), _) => format!("{path} is cut short: writing it has stalled"),
        };
        Err(StatusEvent::RecordingLost { reason, observations: None })
    }
}

fn lock(queue: &Mutex<Queue>) -> MutexGuard<'_, Queue> {
    queue.lock().unwrap_or_else(PoisonError::into_inner)
}
