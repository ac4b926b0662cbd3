//! Makes a recording's file, and compresses it if its name asks for that.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::{FileTypeExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};

/// What has been written is given to the file this often, so that a crash loses less than a second.
pub const FLUSH_INTERVAL: Duration = Duration::from_millis(800);
/// At the end, how long the disk may take nothing before the rest is given up.
pub const DISK_PATIENCE: Duration = Duration::from_secs(5);

/// A watch that could not start must not leave a file that makes the next try fail, so dropping this removes it.
#[derive(Default)]
pub struct Unused(Option<PathBuf>);

impl Unused {
    pub fn keep(&mut self) {
        self.0 = None;
    }
}

impl Drop for Unused {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| _ = fs::remove_file(path));
    }
}

pub fn create(path: &Path) -> Result<(File, Unused)> {
    ensure!(path != Path::new("-"), "--write needs a file, since standard output carries the reports");
    let is_stream = is_stream(path);
    match File::options().write(true).create_new(!is_stream).mode(0o600).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{} already exists; remove it, or record to another name", path.display())
        }
        opened => Ok((
            opened.with_context(|| format!("cannot create {}", path.display()))?,
            Unused((!is_stream).then(|| path.into())),
        )),
    }
}

/// A pipe has nothing to overwrite.
pub fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|it| it.file_type().is_fifo() || it.file_type().is_char_device())
}

pub enum Sink<W: Write> {
    Plain(W),
    Zstd(zstd::Encoder<'static, W>),
}

impl<W: Write> Sink<W> {
    pub fn new(path: &Path, file: W) -> io::Result<Self> {
        match path.extension().is_some_and(|extension| extension == "zst") {
            true => zstd::Encoder::new(file, zstd::DEFAULT_COMPRESSION_LEVEL).map(Self::Zstd),
            false => Ok(Self::Plain(file)),
        }
    }

    pub fn writer(&mut self) -> &mut dyn Write {
        match self {
            Self::Plain(file) => file,
            Self::Zstd(encoder) => encoder,
        }
    }

    pub fn file(&self) -> &W {
        match self {
            Self::Plain(file) => file,
            Self::Zstd(encoder) => encoder.get_ref(),
        }
    }

    pub fn finish(self) -> io::Result<W> {
        match self {
            Self::Plain(file) => Ok(file),
            Self::Zstd(encoder) => encoder.finish(),
        }
    }
}
