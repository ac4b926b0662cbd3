//! The types that every part of kptrace shares: addresses, packet events, facts and reports.
//! It has no I/O, and knows no file format.
//!
//! This crate is internal to kptrace, and may change in any release.

pub mod check;
pub mod coverage;
pub mod culprit;
pub mod dns;
pub mod event;
pub mod facts;
pub mod handshake;
pub mod histogram;
pub mod incident;
pub mod input;
pub mod net;
pub mod pod_selection;
pub mod report;
pub mod said;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod text;
pub mod time;
