//! What CI runs.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{
    ebpf, install, lab,
    product::{self, Profile},
    vm,
};

pub fn lint(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo clippy --workspace --all-targets -- -D warnings").run()?;
    ebpf::clippy(sh)
}

/// Nothing is linked, so the C of TLS's cryptography, which needs Apple's headers, is not compiled.
pub fn macos(sh: &Shell) -> Result<()> {
    const TARGET: &str = "aarch64-apple-darwin";
    install::rust_target(sh, TARGET)?;
    let no_compiler = [("TARGET_CC", "true"), ("TARGET_AR", "true")];
    Ok(cmd!(sh, "cargo clippy --package kptrace --target {TARGET} -- -D warnings").envs(no_compiler).run()?)
}

/// Runs every stage even after one has failed, so that one run shows all that is wrong.
pub fn test(sh: &Shell, filter: Option<&str>) -> Result<()> {
    lab::ensure_root("the lab's tests")?;
    install::lab_tools(sh)?;
    let object = if filter.is_none_or(|filter| "ebpf".contains(filter)) { ebpf::check(sh) } else { Ok(()) };
    // Cargo unifies features across the packages of one command. The lab has its own, so that
    // kptrace's dependencies are compiled once for its tests and its binary.
    let units =
        cmd!(sh, "cargo test --no-fail-fast --workspace --exclude kptrace-lab --exclude xtask {filter...}").run();
    let lab = cmd!(sh, "cargo test --no-fail-fast --package kptrace-lab --package xtask {filter...}")
        .env("KPTRACE", product::binary(sh, Profile::Debug)?)
        .run();
    let kernels = if filter.is_none() { vm::short_set(sh) } else { Ok(()) };
    object?;
    units?;
    lab?;
    kernels
}
