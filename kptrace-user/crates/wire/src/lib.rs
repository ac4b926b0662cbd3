//! The released formats: JSON output, recordings, and the protocol between a client and its agents.
//!
//! Each format has structs of its own, so that a change to the model cannot change a format by
//! accident. A field or a value may be added, and a reader passes over those that it does not know.
//! Any other change needs a new version of the format, and a reader for the old one.
//!
//! This crate is internal to kptrace, and may change in any release.

#[macro_use]
mod frozen;

pub mod json;
pub mod line;
mod net;
mod pod_selection;
pub mod protocol;
pub mod recording;

pub use frozen::Frozen;
