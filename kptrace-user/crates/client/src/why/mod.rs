//! `kptrace why`: makes connections from inside pods, traces them on the nodes concerned, and gives one verdict.

mod answer;
mod between;
mod goal;
pub mod json;
mod judge;
mod policies;
mod round;
mod source;
mod sweep;
mod target;
#[cfg(test)]
mod tests;
pub mod text;

use std::time::Duration;

use wire::protocol::Request;

pub use self::{answer::Answer, between::between, sweep::sweep, target::Target};

pub struct Options {
    /// How long a connection may take.
    pub timeout: Duration,
    /// With the evidence that the agents may use, and no selection.
    pub request: Request,
}
