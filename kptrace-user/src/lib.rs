//! kptrace explains what a Kubernetes node did with a TCP SYN, why, and how to fix it.
//!
//! The library is the command-line program, and [`run`] is all of its public surface. Programs
//! should use `kptrace watch --output json`.

mod cli;
mod commands;

/// Runs kptrace with this process's arguments.
pub fn run() -> std::process::ExitCode {
    cli::run()
}
