//! Helpers for unit tests.

use proptest::test_runner::{Config, RngSeed};

/// Property tests run the same cases every time.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(30465), failure_persistence: None, ..Config::default() }
}
