//! `kptrace explain`.

use std::process::ExitCode;

use anyhow::{Result, bail};

#[derive(clap::Args)]
pub struct Explain {}

impl Explain {
    pub async fn run(self) -> Result<ExitCode> {
        bail!("not written yet")
    }
}
