//! Works out what iptables rules do to a packet, from their text alone.
//!
//! It is pure: no I/O and no clock. It never guesses. Where a match cannot be decided, or is a
//! matter of chance, it follows both ways and gives a [`Branch`] for each.
//!
//! - [`attribute`] names the rule behind what the kernel was seen to do on one hook.
//! - [`journey`] predicts a packet's whole way through a node.
//! - [`near_miss`] says why KUBE-FORWARD did not save a packet that FORWARD dropped.

mod attribute;
mod branch;
mod conntrack;
mod finding;
mod hook;
mod journey;
mod mark;
mod matches;
mod near_miss;
mod packet;
mod rule;
mod sets;
mod target;
#[cfg(test)]
mod tests;
mod truth;
mod walk;

pub use attribute::{Attribution, Fate, Observed, attribute};
pub use branch::{Assumption, Branch, Effect, Obstacle, Outcome, RuleRef, Step};
pub use conntrack::{Connection, Stage, Tracking, Translation};
pub use journey::{Route, journey};
pub use mark::MarkBits;
use near_miss::near_miss;
pub use packet::{AddressType, Device, End, Ip, Kind, Packet};
pub use rule::Question;
pub use truth::Truth;
