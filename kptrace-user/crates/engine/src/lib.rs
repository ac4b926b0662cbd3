//! Turns packet events and facts into reports. It has no I/O and no clock.
//!
//! This crate is internal to kptrace, and may change in any release.

pub mod attempt;
pub mod diagnose;
pub mod merge;
mod scheduler;

pub use scheduler::Engine;
