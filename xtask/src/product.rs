//! Builds the kptrace binary.

use std::{
    env,
    path::{self, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, bail};
use xshell::{Shell, cmd};

use crate::{
    cache,
    debian::{self, Release},
    install,
};

#[derive(Clone, Copy)]
pub enum Profile {
    Debug,
    /// The static binary that is shipped.
    Release,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Architecture {
    X86_64,
    Aarch64,
}

/// The binary for the lab to run: `$KPTRACE` if that is set, else a fresh build.
pub fn binary(sh: &Shell, profile: Profile) -> Result<PathBuf> {
    if let Some(chosen) = env::var_os("KPTRACE") {
        return Ok(path::absolute(chosen)?);
    }
    match profile {
        Profile::Release => static_binary(sh, Architecture::own()?),
        Profile::Debug => {
            cmd!(sh, "cargo build --package kptrace").run()?;
            Ok(target_directory()?.join("debug/kptrace"))
        }
    }
}

pub fn static_binary(sh: &Shell, architecture: Architecture) -> Result<PathBuf> {
    let name = architecture.rust_name();
    let target = format!("{name}-unknown-linux-musl");
    install::rust_target(sh, &target)?;
    let mut cargo = cmd!(sh, "cargo build --package kptrace --profile dist --target {target}");
    if architecture == Architecture::own()? {
        install::debian(sh, &[("musl-gcc", "musl-tools")])?;
    } else {
        // Debian's cross compiler is for glibc. With musl's headers in place of its own, it serves for musl.
        let (compiler, package) =
            (format!("{name}-linux-gnu-gcc"), format!("crossbuild-essential-{}", architecture.debian_name()));
        install::debian(sh, &[(&compiler, &package)])?;
        let linker = format!("CARGO_TARGET_{}_UNKNOWN_LINUX_MUSL_LINKER", name.to_uppercase());
        let (musl, builtin) =
            (musl_headers(sh, architecture)?, cmd!(sh, "{compiler} -print-file-name=include").read()?);
        let flags = format!("-nostdinc -isystem {} -isystem {builtin}", musl.display());
        cargo = cargo.env("TARGET_CC", compiler).env("TARGET_CFLAGS", flags).env(linker, "rust-lld");
    }
    cargo.run()?;
    Ok(target_directory()?.join(target).join("dist/kptrace"))
}

fn musl_headers(sh: &Shell, architecture: Architecture) -> Result<PathBuf> {
    let name = architecture.rust_name();
    let prefix = debian::once(sh, cache::prefix("musl", name)?, |scratch, prefix| {
        Release::open(sh, "bookworm", architecture, scratch)?.unpack(sh, &["musl-dev"], &[], prefix)
    })?;
    Ok(prefix.join(format!("usr/include/{name}-linux-musl")))
}

/// Cargo's target directory, wherever it is configured to be: xtask itself was built into it.
pub fn target_directory() -> Result<PathBuf> {
    let xtask = env::current_exe()?;
    Ok(xtask.ancestors().nth(2).context("xtask is not in a target directory")?.into())
}

impl Architecture {
    pub fn own() -> Result<Self> {
        env::consts::ARCH.parse()
    }

    pub fn rust_name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    pub fn debian_name(self) -> &'static str {
        match self {
            Self::X86_64 => "amd64",
            Self::Aarch64 => "arm64",
        }
    }
}

impl FromStr for Architecture {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "x86_64" | "amd64" => Ok(Self::X86_64),
            "aarch64" | "arm64" => Ok(Self::Aarch64),
            _ => bail!("kptrace is built for x86_64 and aarch64, not for {name}"),
        }
    }
}
