//! The work of each command. `cli` has their flags.

pub mod agent;
pub mod check;
pub mod doctor;
pub mod explain;
pub mod ports;
pub mod watch;
