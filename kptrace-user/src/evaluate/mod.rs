//! Works out what iptables rules do to a packet, from their text alone.
//!
//! It is pure: no I/O and no clock. It never guesses. Where a match cannot be decided, or is a
//! matter of chance, it follows both ways and gives a [`Branch`] for each.
//!
//! - [`evaluate`] names the rule behind what the kernel was seen to do on one hook.
//! - [`journey`] predicts a packet's whole way through a node.

mod attribute;
mod balance;
mod branch;
mod conntrack;
mod finding;
mod hook;
mod journey;
mod mark;
mod matches;
mod near_miss;
mod packet;
mod passage;
mod rule;
mod sets;
mod target;
#[cfg(test)]
mod tests;
mod truth;
mod walk;

use attribute::{Observed, attribute};
pub use balance::balance;
pub use branch::{Assumption, Branch, Effect, Obstacle, Outcome, RuleRef, Step};
pub use conntrack::{Connection, Stage, Tracking, Translation};
pub use journey::{Route, journey};
pub use mark::MarkBits;
use near_miss::near_miss;
pub use packet::{AddressType, Device, End, Ip, Packet};
pub use passage::evaluate;
pub use rule::Question;
pub use truth::Truth;

pub use crate::facts::passage::Kind;
