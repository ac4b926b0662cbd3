//! Writes recordings to files, and replays them.
//!
//! This crate is internal to kptrace, and may change in any release.

mod alignment;
mod cluster_recorder;
mod cluster_source;
mod file;
mod flight;
mod lookahead;
mod multi_file;
mod node_source;
#[cfg(test)]
mod packing_tests;
mod player;
mod recorder;
mod replay;
#[cfg(any(test, feature = "testing"))]
pub mod sample;
mod spool;
#[cfg(test)]
mod tests;

pub use cluster_recorder::ClusterRecorder;
pub use flight::{FlightRecorder, Keep, pieces::MIN_SIZE};
pub use recorder::Recorder;
pub use replay::Replay;
