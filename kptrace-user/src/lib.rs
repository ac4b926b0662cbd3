//! kptrace explains why traffic to a Kubernetes Service fails, and how to fix it.
//!
//! The library is the command-line program, and [`run`] is all of its public surface. Programs
//! should use `kptrace watch --output json`.

// Elsewhere, the flags that are for a node are parsed and never read.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
mod cli;
#[cfg(target_os = "linux")]
mod commands;

/// Runs kptrace with this process's arguments.
pub fn run() -> std::process::ExitCode {
    cli::run()
}
