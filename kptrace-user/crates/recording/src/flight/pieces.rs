//! The files of a flight recording: `night.kpt` has the pieces `night.000001.kpt`, `night.000002.kpt` and so on.

use std::{
    collections::{BTreeMap, VecDeque},
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use wire::recording::{flight::FORMAT, lines::Lines};

use crate::file::{self, Unused};

pub const MIN_SIZE: u64 = 1_000_000;
/// So a full recording always has seven eighths of its size.
const PIECES: u64 = 8;

/// The file that is being written. Before each write it deletes the oldest pieces that would not fit.
pub struct Disk {
    file: File,
    unused: Unused,
    size: u64,
    is_synced: bool,
    pieces: Option<Pieces>,
}

struct Pieces {
    name: PathBuf,
    limit: u64,
    /// That of the file that is being written.
    number: u64,
    /// Oldest first, each with its size.
    old: VecDeque<(PathBuf, u64)>,
}

impl Disk {
    pub fn create(name: &Path, limit: Option<u64>) -> Result<Self> {
        let pieces = limit.map(|limit| Pieces::find(name, limit)).transpose()?;
        Self::open(&pieces.as_ref().map_or(name.into(), |pieces| path(name, pieces.number)), pieces)
    }

    fn open(path: &Path, pieces: Option<Pieces>) -> Result<Self> {
        let (file, unused) = file::create(path)?;
        // It tells another watch that the name is in use. Not every file system has locks.
        let _ = file.try_lock();
        Ok(Self { file, unused, size: 0, is_synced: true, pieces })
    }

    pub fn is_full_with(&self, more: usize) -> bool {
        self.pieces.as_ref().is_some_and(|pieces| self.size + more as u64 >= pieces.limit / PIECES)
    }

    pub fn into_next_piece(mut self) -> io::Result<Self> {
        self.flush()?;
        let Some(mut pieces) = self.pieces.take() else { return Ok(self) };
        pieces.old.push_back((path(&pieces.name, pieces.number), self.size));
        pieces.number += 1;
        Self::open(&path(&pieces.name, pieces.number), Some(pieces))
            .map_err(|error| io::Error::other(format!("{error:#}")))
    }
}

impl Write for Disk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(pieces) = &mut self.pieces {
            pieces.make_room(self.size + bytes.len() as u64)?;
        }
        self.unused.keep();
        self.is_synced = false;
        self.file.write(bytes).inspect(|written| self.size += *written as u64)
    }

    /// What it records may end in a crash of the whole machine.
    fn flush(&mut self) -> io::Result<()> {
        match std::mem::replace(&mut self.is_synced, true) || !self.file.metadata()?.is_file() {
            true => Ok(()),
            false => self.file.sync_data(),
        }
    }
}

impl Pieces {
    /// The pieces of earlier watches count toward the limit. A file that only has such a name is left alone.
    fn find(name: &Path, limit: u64) -> Result<Self> {
        let is_name = name != Path::new("-") && name.file_name().is_some_and(|it| it.to_str().is_some());
        ensure!(is_name && !file::is_stream(name) && !name.is_dir(), "--rotate needs the name of a file for --write");
        let (found, mut old) = (list(name), VecDeque::new());
        for path in found.values().filter(|path| path.symlink_metadata().is_ok_and(|it| it.is_file())) {
            let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                bail!("another watch is writing {}; record to another name", path.display());
            }
            let size = file.metadata()?.len();
            old.extend(Lines::open(file).is_ok_and(|lines| lines.has_format(FORMAT)).then(|| (path.clone(), size)));
        }
        Ok(Self { name: name.into(), limit, number: found.keys().last().map_or(1, |last| last + 1), old })
    }

    fn make_room(&mut self, for_newest: u64) -> io::Result<()> {
        while self.old.iter().map(|(_, size)| size).sum::<u64>() + for_newest > self.limit
            && let Some((oldest, _)) = self.old.pop_front()
        {
            fs::remove_file(oldest)
                .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        }
        Ok(())
    }
}

/// What stands before a piece's number, and after it.
fn around(name: &Path) -> (String, String) {
    let name = name.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.strip_suffix(".zst").unwrap_or(&name);
    let stem = stem.rsplit_once('.').map(|(stem, _)| stem).filter(|stem| !stem.is_empty()).unwrap_or(stem);
    (format!("{stem}."), name[stem.len()..].into())
}

fn path(name: &Path, number: u64) -> PathBuf {
    let (before, after) = around(name);
    name.with_file_name(format!("{before}{number:06}{after}"))
}

/// The files that are named as pieces of `name`, by their numbers.
pub fn list(name: &Path) -> BTreeMap<u64, PathBuf> {
    let (before, after) = around(name);
    let directory = name.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let piece = |entry: io::Result<fs::DirEntry>| {
        let own = entry.ok()?.file_name();
        let number = own.to_str()?.strip_prefix(&before)?.strip_suffix(&after)?.parse::<u32>().ok()?.into();
        Some((number, path(name, number))).filter(|(_, path)| path.file_name() == Some(&own))
    };
    fs::read_dir(directory).into_iter().flatten().filter_map(piece).collect()
}
