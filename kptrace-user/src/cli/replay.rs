//! `kptrace replay`.

use std::process::ExitCode;

use anyhow::{Result, bail};

#[derive(clap::Args)]
pub struct Replay {}

impl Replay {
    pub async fn run(self) -> Result<ExitCode> {
        bail!("not written yet")
    }
}
