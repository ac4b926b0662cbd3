//! The released formats: JSON output, recordings, and the protocol between a client and its agents.
//!
//! This crate is internal to kptrace, and may change in any release.

pub mod line;
pub mod protocol;
pub mod recording;
