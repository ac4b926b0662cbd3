//! Stands in for the trace table's rate limit, on a node that has not loaded `nft_limit`.

use std::time::Duration;

use model::time::Moment;

/// About what the limit in the kernel lets through.
const HITS_A_SECOND: usize = 10_000;
const SECOND: Duration = Duration::from_secs(1);

/// Long, since each change to the table makes others' nftables transactions start again.
pub const PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Breaker {
    second_ends: Moment,
    hits: usize,
    paused_until: Option<Moment>,
}

impl Breaker {
    pub fn is_paused(&self) -> bool {
        self.paused_until.is_some()
    }

    /// Returns whether a pause starts or ends now.
    pub fn count(&mut self, hits: usize, has_overflowed: bool, now: Moment) -> bool {
        if now >= self.second_ends {
            (self.second_ends, self.hits) = (now + SECOND, 0);
        }
        self.hits += hits;
        let was_paused = self.is_paused();
        self.paused_until = match self.paused_until {
            Some(until) => Some(until).filter(|until| now < *until),
            None => (has_overflowed || self.hits > HITS_A_SECOND).then(|| now + PAUSE),
        };
        self.is_paused() != was_paused
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rate_goes_on_and_a_flood_pauses_for_a_while() {
        let (mut breaker, at) = (Breaker::default(), |seconds| Moment(0) + SECOND * seconds);
        assert!((1..5).all(|second| !breaker.count(9_000, false, at(second))));
        assert!(breaker.count(2_000, false, at(4)) && breaker.is_paused());
        assert!(!breaker.count(0, false, at(33)));
        assert!(breaker.count(0, false, at(34)) && !breaker.is_paused());
        assert!(breaker.count(0, true, at(35)));
    }
}
