//! `kptrace check`.

use std::process::ExitCode;

use anyhow::{Result, bail};

#[derive(clap::Args)]
pub struct Check {}

impl Check {
    pub async fn run(self) -> Result<ExitCode> {
        bail!("not written yet")
    }
}
