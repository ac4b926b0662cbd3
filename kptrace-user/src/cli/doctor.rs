//! `kptrace doctor`.

use std::{io, process::ExitCode};

use anyhow::Result;
use kubernetes::Sources;
use output::ignore_closed_pipe;

use super::Listing;
use crate::commands::doctor::{self, State};

#[derive(clap::Args)]
#[command(after_help = "Attaches nothing and changes nothing. Exits 1 if watch cannot work here.")]
pub struct Doctor {
    /// How to show the findings
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Listing,
    #[command(flatten)]
    sources: Sources,
}

impl Doctor {
    pub async fn run(self) -> Result<ExitCode> {
        let (findings, out) = (doctor::examine(&self.sources).await?, &mut io::stdout().lock());
        ignore_closed_pipe(match self.output {
            Listing::Text => doctor::write_text(&findings, super::ports::look(), out),
            Listing::Json => doctor::write_json(&findings, out),
        })?;
        let has_failed = findings.iter().any(|finding| finding.state == State::Failed);
        Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}
