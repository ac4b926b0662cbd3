//! The command line.

mod signals;
mod values;
mod watch;

use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgAction, Parser, Subcommand};

use crate::logging;

/// Explains what a Kubernetes node did with a TCP SYN, why, and how to fix it.
#[derive(Parser)]
#[command(name = "kptrace", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Say more on stderr; -vv adds the kernel side's messages
    #[arg(short, long, action = ArgAction::Count, global = true, help_heading = "Options")]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Trace connection attempts live, and explain each that fails
    Watch(watch::Watch),
}

pub fn run() -> ExitCode {
    let cli = Cli::parse();
    logging::init(cli.verbose);
    execute(cli.command).unwrap_or_else(|error| {
        logging::say(&format!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

fn execute(command: Command) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match command {
        Command::Watch(watch) => runtime.block_on(watch.run()).map(|()| ExitCode::SUCCESS),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_flags_are_consistent() {
        super::Cli::command().debug_assert();
    }
}
