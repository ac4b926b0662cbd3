//! Parses firewall rules, and works out what they do to a packet. It has no I/O.
//!
//! This crate is internal to kptrace, and may change in any release.

pub mod evaluate;
pub mod kube_proxy;
pub mod save;
