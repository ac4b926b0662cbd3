//! Works out what rules do to a packet.
//!
//! It never guesses. Where a match cannot be decided, or is a matter of chance, it follows both ways and
//! gives a [`Branch`] for each.
//!
//! - [`evaluate`] names the rule behind what the kernel was seen to do on one hook.
//! - [`traverse`] predicts a packet's whole way through a node.

mod action;
mod attribute;
mod balance;
mod branch;
mod conntrack;
mod field;
mod finding;
mod hook;
mod hook_query;
mod ipset;
mod link;
mod mark;
mod matches;
mod packet;
#[cfg(test)]
mod tests;
mod traverse;
mod walk;

pub(crate) use self::{matches::is_sure_to_match, walk::always_accepts};
use crate::Truth;

pub use balance::balance;
pub use branch::{Assumption, Branch, Effect, Obstacle, Outcome, Progress, Question, RuleRef, Step};
pub use conntrack::{Connection, Stage, Tracking, Translation};
pub use hook_query::{evaluate, evaluate_link};
pub use mark::MarkBits;
pub use packet::{AddressType, Device, End, Ip, Packet};
pub use traverse::{Route, traverse};

pub use model::facts::hook_query::Kind;
