//! Counts over time, by the records' own times.

use std::collections::BTreeMap;

use jiff::Timestamp;

/// The length of a sparkline.
pub const BUCKETS: usize = 60;
/// A live rate is the mean of so many seconds.
const RATE_SECONDS: i64 = 10;

/// The stretch of time that sparklines show: the last minute, or the whole of a replay.
#[derive(Clone, Copy)]
pub struct Timeline {
    pub is_replay: bool,
    /// The first and the last time seen.
    pub span: Option<(Timestamp, Timestamp)>,
    bucket_seconds: i64,
}

/// The attempts in each of the latest buckets that had any.
#[derive(Clone, Default)]
pub struct History(BTreeMap<i64, u64>);

impl Timeline {
    pub fn new(is_replay: bool) -> Self {
        Self { is_replay, span: None, bucket_seconds: 1 }
    }

    /// Returns how many times the buckets had to double in length.
    pub fn include(&mut self, time: Timestamp) -> u32 {
        let (first, last) = self.span.map_or((time, time), |(first, last)| (first.min(time), last.max(time)));
        self.span = Some((first, last));
        let mut doublings = 0;
        while self.is_replay && self.bucket(last) - self.bucket(first) >= BUCKETS as i64 {
            self.bucket_seconds *= 2;
            doublings += 1;
        }
        doublings
    }

    pub fn at(self, now: Timestamp) -> Self {
        let first = self.span.map_or(now, |(first, _)| first.min(now));
        if self.is_replay { self } else { Self { span: Some((first, now)), ..self } }
    }

    pub fn bucket(&self, time: Timestamp) -> i64 {
        time.as_second().div_euclid(self.bucket_seconds)
    }

    pub fn seconds(&self) -> i64 {
        self.bucket_seconds * BUCKETS as i64
    }

    /// Each count with its place on a sparkline, where the oldest is 0.
    pub fn place<'a>(&self, history: &'a History) -> impl Iterator<Item = (usize, u64)> + use<'a> {
        let last = self.span.map_or(0, |(_, last)| self.bucket(last));
        let first = last + 1 - BUCKETS as i64;
        history.0.range(first..=last).map(move |(bucket, count)| ((bucket - first) as usize, *count))
    }

    /// Attempts a second: lately, or over the whole of a replay.
    pub fn rate(&self, history: &History) -> f64 {
        let Some((first, last)) = self.span else { return 0.0 };
        let window = Timestamp::from_second(last.as_second() - RATE_SECONDS).unwrap_or(first);
        let from = if self.is_replay { first } else { first.max(window) };
        let attempts: u64 = history.0.range(self.bucket(from)..).map(|(_, count)| count).sum();
        attempts as f64 / from.duration_until(last).as_secs_f64().max(1.0)
    }
}

impl History {
    pub fn add(&mut self, bucket: i64, attempts: i64) {
        let count = self.0.entry(bucket).or_default();
        *count = count.saturating_add_signed(attempts);
        if self.0.len() > BUCKETS {
            self.0.pop_first();
        }
    }

    pub fn take_back(&mut self, bucket: i64) {
        self.0.entry(bucket).and_modify(|count| *count = count.saturating_sub(1));
    }

    /// Follows a doubling of the buckets' length.
    pub fn coarsen(&mut self) {
        for (bucket, count) in std::mem::take(&mut self.0) {
            *self.0.entry(bucket.div_euclid(2)).or_default() += count;
        }
    }
}
