//! Records that have left the ring buffer and are still to be read. They are much alike, and wait compressed.

use std::{collections::VecDeque, io};

/// About 13,000 dropped SYNs.
const MAX_RECORDS: usize = 1 << 16;
const BLOCK_BYTES: usize = 1 << 16;
const FASTEST: i32 = -5;
/// It comes before each record.
type Length = u32;

#[derive(Default)]
pub struct Backlog {
    /// The oldest block, and how much of it has been read.
    reading: Vec<u8>,
    read: usize,
    compressed: VecDeque<Vec<u8>>,
    /// The newest block.
    writing: Vec<u8>,
    records: usize,
}

impl Backlog {
    pub fn is_full(&self) -> bool {
        self.records >= MAX_RECORDS
    }

    pub fn push(&mut self, record: &[u8]) -> io::Result<()> {
        self.writing.extend((record.len() as Length).to_ne_bytes());
        self.writing.extend(record);
        self.records += 1;
        if self.writing.len() >= BLOCK_BYTES {
            // The compressor's own buffer has room for a block that does not shrink.
            self.compressed.push_back(zstd::bulk::compress(&self.writing, FASTEST)?.as_slice().into());
            self.writing.clear();
        }
        Ok(())
    }

    pub fn pop(&mut self) -> io::Result<Option<&[u8]>> {
        if self.read == self.reading.len() {
            self.read = 0;
            self.reading = match self.compressed.pop_front() {
                Some(block) => zstd::bulk::decompress(&block, 2 * BLOCK_BYTES)?,
                None => std::mem::take(&mut self.writing),
            };
        }
        let Some((length, rest)) = self.reading[self.read..].split_first_chunk() else { return Ok(None) };
        let record = &rest[..Length::from_ne_bytes(*length) as usize];
        self.read += length.len() + record.len();
        self.records -= 1;
        Ok(Some(record))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(model::testing::seeded())]

        #[test]
        fn gives_back_each_record_in_order(steps in vec((0..200usize, 0..200usize, 1..1200usize), 1..4)) {
            let (mut backlog, mut expected) = (Backlog::default(), VecDeque::new());
            for (pushes, pops, length) in steps.into_iter().chain([(0, 600, 0)]) {
                for number in 0..pushes {
                    let record: Vec<u8> = vec![number as u8; length];
                    backlog.push(&record)?;
                    expected.push_back(record);
                }
                for _ in 0..pops {
                    prop_assert_eq!(backlog.pop()?.map(Vec::from), expected.pop_front());
                }
                prop_assert_eq!(backlog.records, expected.len());
            }
        }
    }
}
