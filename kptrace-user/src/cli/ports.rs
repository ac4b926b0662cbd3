//! `kptrace ports`.

use std::process::ExitCode;

use anyhow::{Result, bail};

#[derive(clap::Args)]
pub struct Ports {}

impl Ports {
    pub async fn run(self) -> Result<ExitCode> {
        bail!("not written yet")
    }
}
