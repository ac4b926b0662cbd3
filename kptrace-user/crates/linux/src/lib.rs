//! Everything that talks to the kernel: probes, the rule trace, netlink, `/proc` and the node's tools.
//!
//! This crate is internal to kptrace, and may change in any release.

#[cfg(test)]
mod evaluator_tests;
pub mod facts;
pub mod netlink;
pub mod node;
pub mod probes;
pub mod rulebook;
pub mod trace;
pub mod tracer;
