//! The lines of a file that may have been through Windows, each of bounded length.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

const MAX_HEADER: usize = 1 << 20;

pub struct Lines {
    source: BufReader<Box<dyn Read + Send>>,
    pub line: Vec<u8>,
    pub number: u64,
}

impl Lines {
    /// Reads the first.
    pub fn open(source: impl Read + Send + 'static) -> Result<Self> {
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
        let mut lines = Self { source: BufReader::with_capacity(1 << 16, Box::new(text)), line: Vec::new(), number: 0 };
        ensure!(lines.advance(MAX_HEADER).context("it is not a recording")?, "it is empty");
        Ok(lines)
    }

    /// Reads the next line that is not blank, if there is one.
    pub fn advance(&mut self, limit: usize) -> Result<bool> {
        loop {
            self.line.clear();
            self.number += 1;
            let length = self.source.by_ref().take(limit as u64 + 1).read_until(b'\n', &mut self.line)?;
            ensure!(length <= limit, "line {} is longer than {} MiB", self.number, limit >> 20);
            if length == 0 || !self.line.trim_ascii().is_empty() {
                return Ok(length > 0);
            }
        }
    }
}

/// The parser sees one line at a time, so its "at line 1" would mislead.
pub fn without_position(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(text.as_str(), |(words, _)| words).chars().take(200).collect()
}
