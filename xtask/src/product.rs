//! Builds the kptrace binary.

use std::{
    env,
    path::{self, PathBuf},
};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::install;

#[derive(Clone, Copy)]
pub enum Profile {
    Debug,
    Release,
}

/// The binary for the lab to run: `$KPTRACE` if that is set, else a fresh build.
pub fn binary(sh: &Shell, profile: Profile) -> Result<PathBuf> {
    if let Some(chosen) = env::var_os("KPTRACE") {
        return Ok(path::absolute(chosen)?);
    }
    let (flag, directory) = match profile {
        Profile::Debug => (None, "debug"),
        Profile::Release => (Some("--release"), "release"),
    };
    cmd!(sh, "cargo build --package kptrace {flag...}").run()?;
    Ok(target_directory()?.join(directory).join("kptrace"))
}

pub fn dist(sh: &Shell) -> Result<()> {
    let target = format!("{}-unknown-linux-musl", env::consts::ARCH);
    install::debian(sh, &[("musl-gcc", "musl-tools")])?;
    install::rust_target(sh, &target)?;
    cmd!(sh, "cargo build --package kptrace --release --target {target}").run()?;
    let directory = target_directory()?;
    let binary = sh.create_dir(directory.join("dist"))?.join("kptrace");
    sh.copy_file(directory.join(target).join("release/kptrace"), &binary)?;
    println!("The static binary is {}", binary.display());
    Ok(())
}

/// Cargo's target directory, wherever it is configured to be: xtask itself was built into it.
pub fn target_directory() -> Result<PathBuf> {
    let xtask = env::current_exe()?;
    Ok(xtask.ancestors().nth(2).context("xtask is not in a target directory")?.into())
}
