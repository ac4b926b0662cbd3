//! A time as people give it to `--since` and `--until`.

use std::str::FromStr;

use jiff::{
    SignedDuration, Span, SpanRelativeTo, Timestamp,
    civil::{DateTime, Time},
    tz::TimeZone,
};

/// Somebody who asks for a time this shortly before a recording's start does not mean the next day.
const EARLY: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Copy, Debug)]
pub enum When {
    Exact(Timestamp),
    Local(DateTime),
    TimeOfDay(Time),
    Ago(SignedDuration),
}

impl FromStr for When {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let in_utc = || text.strip_suffix(" UTC").and_then(|rest| format!("{rest}Z").parse().ok());
        // "3:10" is a time of day, although it could be read as a length of time too.
        let of_day = || format!("{}{text}", if text.find(':')? == 1 { "0" } else { "" }).parse().ok();
        let ago = || text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok();
        (text.parse().ok().or_else(in_utc).map(Self::Exact))
            .or_else(|| text.parse().ok().map(Self::Local))
            .or_else(|| of_day().map(Self::TimeOfDay))
            .or_else(|| ago().filter(|_| !text.contains(':')).map(|ago| Self::Ago(ago.abs())))
            .ok_or("expected a time such as 03:10, \"2026-03-01 03:10\" or 2026-03-01T02:10:00Z, or how long ago, such as 10m")
    }
}

impl When {
    /// A time of day is the first such from about `start` on. `None` if it is out of range.
    pub fn resolve(self, start: Timestamp, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        match self {
            Self::Exact(time) => Some(time),
            Self::Local(time) => zone.to_timestamp(time).ok(),
            Self::Ago(ago) => now.checked_sub(ago).ok(),
            Self::TimeOfDay(time) => {
                let earliest = zone.to_datetime(start.checked_sub(EARLY).ok()?);
                let day = if time < earliest.time() { earliest.date().tomorrow().ok()? } else { earliest.date() };
                zone.to_timestamp(day.to_datetime(time)).ok()
            }
        }
    }
}
