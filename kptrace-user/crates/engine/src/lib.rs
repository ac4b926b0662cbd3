//! Turns packet events and facts into reports. It has no I/O and no clock.
//!
//! This crate is internal to kptrace, and may change in any release.

mod attempt;
mod compactor;
mod diagnose;
mod history;
pub mod merge;
pub mod predict;
mod scheduler;
#[cfg(test)]
mod tests;

pub use compactor::Compactor;
pub use diagnose::{DNS_PATIENCE, PATIENCE};
pub use scheduler::Engine;

/// The edition of the questions that the diagnosis asks. A recording of this edition holds every answer
/// that its replay waits for, and one of another may not. Raise it whenever a finder asks anything new.
pub const QUESTIONS: u32 = 4;
