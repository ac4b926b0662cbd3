//! The work of each command on a node. `cli` has their flags, and the crate `client` what needs no Linux.

pub mod agent;
pub mod check;
pub mod doctor;
pub mod explain;
pub mod ports;
pub mod watch;
pub mod why;
