//! Points in time on the kernel's monotonic clock, which the probes stamp their events with.

use std::{ops, time::Duration};

use jiff::{SignedDuration, Timestamp};

/// Nanoseconds of `CLOCK_MONOTONIC`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub u64);

impl Moment {
    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl ops::Add<Duration> for Moment {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_nanos() as u64))
    }
}

impl ops::Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_nanos() as u64))
    }
}

/// One instant on both clocks, by which any [`Moment`] becomes a date.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Clock {
    pub moment: Moment,
    pub wall: Timestamp,
}

impl Clock {
    pub fn timestamp(self, moment: Moment) -> Timestamp {
        let offset = SignedDuration::from_nanos(moment.0.wrapping_sub(self.moment.0) as i64);
        self.wall.checked_add(offset).unwrap_or(self.wall)
    }

    /// When a date was. One that is still to come, by another machine's clock, is now.
    pub fn moment_of(self, date: Timestamp) -> Moment {
        self.moment - date.duration_until(self.wall).try_into().unwrap_or_default()
    }
}
