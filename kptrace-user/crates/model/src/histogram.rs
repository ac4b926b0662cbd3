//! How long many handshakes took, in little memory.

use std::{collections::BTreeMap, time::Duration};

/// So a percentile is off by 4.5% at most.
const BUCKETS_TO_DOUBLE: f64 = 8.0;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    /// Bucket `n` starts at 2^(n/8) microseconds. The last one has all from about an hour on.
    pub buckets: BTreeMap<u8, u64>,
    pub longest: Duration,
}

impl Histogram {
    pub fn add(&mut self, time: Duration) {
        *self.buckets.entry(bucket(time)).or_default() += 1;
        self.longest = self.longest.max(time);
    }

    /// The longest stays what it was.
    pub fn take_back(&mut self, time: Duration) {
        self.buckets.entry(bucket(time)).and_modify(|count| *count = count.saturating_sub(1));
    }

    pub fn merge(&mut self, other: &Self) {
        for (bucket, count) in &other.buckets {
            let own = self.buckets.entry(*bucket).or_default();
            *own = own.saturating_add(*count);
        }
        self.longest = self.longest.max(other.longest);
    }

    /// The time that so many in a hundred did not exceed. `None` if there were none.
    pub fn percentile(&self, percent: u8) -> Option<Duration> {
        let total: u128 = self.buckets.values().map(|count| u128::from(*count)).sum();
        let (rank, mut below) = ((total * u128::from(percent)).div_ceil(100).max(1), 0);
        let (bucket, _) = self.buckets.iter().find(|(_, count)| {
            below += u128::from(**count);
            below >= rank
        })?;
        let middle = Duration::from_secs_f64(((f64::from(*bucket) + 0.5) / BUCKETS_TO_DOUBLE).exp2() / 1e6);
        Some(if rank == total { self.longest } else { middle.min(self.longest) })
    }
}

fn bucket(time: Duration) -> u8 {
    ((time.as_secs_f64() * 1e6).log2() * BUCKETS_TO_DOUBLE) as u8
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn with_no_time_there_is_no_percentile() {
        let mut histogram = Histogram::default();
        histogram.add(Duration::ZERO);
        histogram.take_back(Duration::ZERO);
        assert_eq!(histogram.percentile(50), None);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_percentile_is_near_the_true_one(mut times in prop::collection::vec(1u64..100_000_000, 1..200), percent in 1u8..=100) {
            let mut halves = [Histogram::default(), Histogram::default()];
            times.iter().for_each(|time| halves[*time as usize % 2].add(Duration::from_micros(*time)));
            let [mut whole, other] = halves;
            whole.merge(&other);
            times.sort_unstable();
            let exact = times[(times.len() * usize::from(percent)).div_ceil(100) - 1] as f64;
            prop_assert!((whole.percentile(percent).unwrap().as_secs_f64() * 1e6 / exact - 1.0).abs() < 0.045);
        }
    }
}
