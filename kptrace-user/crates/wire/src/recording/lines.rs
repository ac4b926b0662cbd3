//! What all kinds of recording share: a header, then lines of JSON, each of bounded length.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::DeserializeOwned;
use serde_json::Value;

const MAX_HEADER: usize = 1 << 20;
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

pub struct Lines {
    source: BufReader<Box<dyn Read + Send>>,
    line: Vec<u8>,
    pub(super) number: u64,
    /// Null if the first line is no JSON.
    header: Value,
}

/// What a reader finds next.
pub enum Next<T> {
    Line(T),
    End,
    /// The file stops short of its end line.
    Cut,
}

impl Lines {
    /// Reads the first. The file may be compressed with zstd, or have been saved on Windows.
    pub fn open(mut source: impl Read + Send + 'static) -> Result<Self> {
        let mut start = Vec::new();
        source.by_ref().take(ZSTD_MAGIC.len() as u64).read_to_end(&mut start)?;
        let (is_compressed, source) = (start == ZSTD_MAGIC, io::Cursor::new(start).chain(source));
        let source: Box<dyn Read + Send> =
            if is_compressed { Box::new(zstd::Decoder::new(source)?) } else { Box::new(source) };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
        let source = BufReader::with_capacity(1 << 16, Box::new(text) as _);
        let mut lines = Self { source, line: Vec::new(), number: 0, header: Value::Null };
        ensure!(lines.advance(MAX_HEADER).context("it is not a recording")?, "it is empty");
        lines.header = serde_json::from_slice(&lines.line).unwrap_or_default();
        Ok(lines)
    }

    pub fn has_format(&self, format: &str) -> bool {
        self.header["format"] == format
    }

    pub(super) fn header<T: DeserializeOwned>(&self, format: &str, version: u32) -> Result<T> {
        if !self.has_format(format) {
            bail!(match &self.line[..] {
                _ if self.header["schema"].is_number() =>
                    "it holds JSON reports; a recording is made with `watch --write FILE`",
                [0x1f, 0x8b, ..] => "it is compressed with gzip; unpack it, or pipe it to `replay -`",
                line if line.starts_with(br#"{"format":"kptrace-"#) => "its first line is cut short or damaged",
                _ => "it is not a recording, which is made with `watch --write FILE`",
            });
        }
        let found = &self.header["version"];
        if found.as_u64() > Some(version.into()) {
            bail!("its format is version {found}, and this kptrace reads up to {version}; use a newer kptrace");
        }
        ensure!(*found == version, "its first line is damaged: there is no format version {found}");
        T::deserialize(&self.header).context("its first line is damaged")
    }

    /// What `parse` makes of the next line. `None` if there is none, or only the start of a last one.
    pub(super) fn next<T>(
        &mut self,
        limit: usize,
        parse: impl FnOnce(&[u8]) -> serde_json::Result<T>,
    ) -> Result<Option<T>> {
        if !self.advance(limit)? {
            return Ok(None);
        }
        let number = self.number;
        match parse(&self.line) {
            Ok(line) => Ok(Some(line)),
            Err(_) if !self.advance(limit)? => Ok(None),
            Err(error) => bail!("line {number} is damaged: {}", without_position(&error)),
        }
    }

    pub(super) fn expect_end(&mut self) -> Result<()> {
        let has_more = self.advance(super::MAX_LINE)?;
        ensure!(!has_more, "line {} comes after the end; give each recording as a file of its own", self.number);
        Ok(())
    }

    /// Reads the next line that is not blank, if there is one.
    fn advance(&mut self, limit: usize) -> Result<bool> {
        loop {
            self.line.clear();
            self.number += 1;
            let length = match self.source.by_ref().take(limit as u64 + 1).read_until(b'\n', &mut self.line) {
                // A compressed file that was never finished.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => self.line.len(),
                read => read.with_context(|| format!("cannot read line {}", self.number))?,
            };
            ensure!(length <= limit, "line {} is longer than {} MiB", self.number, limit >> 20);
            if length == 0 || !self.line.trim_ascii().is_empty() {
                return Ok(length > 0);
            }
        }
    }
}

/// The parser sees one line at a time, so its "at line 1" would mislead.
fn without_position(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(text.as_str(), |(words, _)| words).chars().take(200).collect()
}
