//! A three-node Kubernetes cluster in Linux namespaces, and the means to test kptrace on it.
//!
//! [`host`] makes the machines, [`network`] wires them, [`cluster`] runs Kubernetes on them, and
//! [`Lab`] puts the three together. A [`scenario`] breaks a lab, and [`watch`] runs kptrace on it.
//!
//! Nothing is named or stored outside the namespaces, so a lab
//! ends with the process that made it, however that process ends.

pub mod bpf;
pub mod cache;
pub mod client;
pub mod cluster;
pub mod dns;
pub mod established;
mod firewall;
pub mod host;
pub mod joins;
mod lab;
pub mod load;
pub mod network;
pub mod runner;
pub mod scenario;
pub mod server;
pub mod symptom;
pub mod udp;
pub mod wait;
pub mod watch;

pub use lab::{Lab, Options};
