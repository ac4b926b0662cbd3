//! What is made from the flags' definitions: shell completions and manual pages.

use std::{
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use output::ignore_closed_pipe;

use super::Cli;

pub fn completions(shell: Shell) -> Result<ExitCode> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kptrace", &mut script);
    ignore_closed_pipe(io::stdout().write_all(&script)).map(|()| ExitCode::SUCCESS)
}

pub fn manual_pages(directory: &Path) -> Result<ExitCode> {
    clap_mangen::generate_to(Cli::command(), directory)
        .with_context(|| format!("cannot write to {}", directory.display()))?;
    Ok(ExitCode::SUCCESS)
}
