//! Works out what iptables rules do to a packet, from their text alone.
//!
//! It is pure: no I/O and no clock. It never guesses. Where a match cannot be decided, or is a
//! matter of chance, it follows both ways and gives a [`Branch`] for each.
//!
//! - [`evaluate`] names the rule behind what the kernel was seen to do on one hook.
//! - [`traverse`] predicts a packet's whole way through a node.

mod attribute;
mod balance;
mod branch;
mod conntrack;
mod finding;
mod hook;
mod hook_query;
mod mark;
mod matches;
mod near_miss;
mod packet;
mod rule;
mod sets;
mod target;
#[cfg(test)]
mod tests;
mod traverse;
mod truth;
mod walk;

use self::{
    attribute::{Observed, attribute},
    near_miss::near_miss,
};

pub use balance::balance;
pub use branch::{Assumption, Branch, Effect, Obstacle, Outcome, RuleRef, Step};
pub use conntrack::{Connection, Stage, Tracking, Translation};
pub use hook_query::evaluate;
pub use mark::MarkBits;
pub use packet::{AddressType, Device, End, Ip, Packet};
pub use rule::Question;
pub use traverse::{Route, traverse};
pub use truth::Truth;

pub use model::facts::hook_query::Kind;
