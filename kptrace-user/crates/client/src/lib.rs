//! The commands that run on an operator's own machine, whatever its system: those for a cluster, and for a saved dump.
//!
//! This crate is internal to kptrace, and may change in any release.

pub mod check;
pub mod explain;
pub mod names;
pub mod replay;
pub mod watch;
pub mod why;
