//! The kernel's nft trace, which names every rule that a packet matches.
//!
//! kptrace adds one table whose only action is to set the trace bit on handshake packets, and
//! listens to the traces that follow.

pub mod breaker;
pub mod guards;
mod listener;
mod program;
mod table;

pub use listener::Listener;
pub use table::Table;

/// Every kptrace's table starts with this, and none of them is evidence.
pub const TABLE_PREFIX: &str = "kptrace-";
