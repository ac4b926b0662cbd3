//! Parses firewall rules into one typed form, works out what they do to a packet, and knows who keeps
//! them. It has no I/O.
//!
//! This crate is internal to kptrace, and may change in any release.

mod error;
pub mod evaluate;
pub mod ipset;
pub mod iptables;
pub mod nft;
pub mod owner;
pub mod rule;
mod ruleset;
mod saved;
mod truth;

pub use error::{Expected, ParseError};
pub use ruleset::{BaseChain, Chain, ChainText, Extent, Listed, Ruleset, SetText, Site, Source, Table};
pub use saved::{Misprint, parse};
pub use truth::Truth;
