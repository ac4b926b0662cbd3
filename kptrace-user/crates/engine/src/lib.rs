//! Turns packet events and facts into reports. It has no I/O and no clock.
//!
//! This crate is internal to kptrace, and may change in any release.

pub mod attempt;
pub mod diagnose;
pub mod merge;
mod scheduler;

pub use scheduler::Engine;

/// The edition of the questions that the diagnosis asks. A recording of this edition holds every answer
/// that its replay waits for, and one of another may not. Raise it whenever a finder asks anything new.
pub const QUESTIONS: u32 = 1;
