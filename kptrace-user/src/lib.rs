//! kptrace explains what a Kubernetes node did with a TCP SYN, why, and how to fix it.
//!
//! The library is the command-line program, and [`run`] is all of its public surface. Programs
//! should use `kptrace watch --output json`.

mod agent;
mod attempt;
mod check;
mod cli;
mod cluster;
mod diagnose;
mod doctor;
mod engine;
mod evaluate;
mod explain;
mod facts;
mod fleet;
mod logging;
mod merge;
mod net;
mod netlink;
mod node;
mod observation;
mod output;
mod ports;
mod probes;
mod recording;
mod report;
mod rules;
#[cfg(test)]
mod testing;
mod text;
mod time;
mod trace;
mod watch;

/// Runs kptrace with this process's arguments.
pub fn run() -> std::process::ExitCode {
    cli::run()
}
