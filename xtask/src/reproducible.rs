//! A rustc wrapper that makes the eBPF object the same wherever it is built.
//!
//! Two things carry the build machine into the object. Source paths end up in its BTF. And
//! symbol names hash `-C metadata`, which cargo derives from the place of `rust-src` and from
//! the host's build scripts and macros. Cargo has no setting for the second, so xtask stands
//! between it and rustc and replaces both with the crate's name and version.

use std::{env, ffi::OsString, os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result};
use xshell::Cmd;

use crate::ebpf::TARGET;

const WRAPPING: &str = "KPTRACE_XTASK_WRAPS_RUSTC";

pub fn wrap(cargo: Cmd<'_>) -> Result<Cmd<'_>> {
    Ok(cargo.env("RUSTC_WRAPPER", env::current_exe()?).env(WRAPPING, "1"))
}

pub fn is_wrapping_rustc() -> bool {
    env::var_os(WRAPPING).is_some()
}

pub fn run_rustc() -> Result<()> {
    let mut arguments = env::args_os().skip(1);
    let mut rustc = Command::new(arguments.next().context("cargo named no compiler")?);
    let arguments: Vec<OsString> = arguments.collect();
    let metadata = arguments.iter().position(|it| it.as_encoded_bytes().starts_with(b"metadata="));
    match metadata.filter(|_| arguments.iter().any(|argument| argument == TARGET)) {
        None => rustc.args(arguments),
        Some(index) => {
            let package = format!("{}-{}", env::var("CARGO_PKG_NAME")?, env::var("CARGO_PKG_VERSION")?);
            rustc
                .args(&arguments[..index])
                .arg(format!("metadata={package}"))
                .args(&arguments[index + 1..])
                .args(remappings(&package)?)
        }
    };
    Err(rustc.exec()).context("cannot run rustc")
}

/// The last matching prefix wins. The workspace's own files stay relative and so readable, which
/// lets the linker put their lines into the BTF for the verifier's log.
fn remappings(package: &str) -> Result<Vec<String>> {
    let mut prefixes = vec![(env::current_dir()?.display().to_string(), ".".to_owned())];
    prefixes.push((env::var("CARGO_MANIFEST_DIR")?, format!("/{package}")));
    if let Ok(generated) = env::var("OUT_DIR") {
        prefixes.push((generated, format!("/{package}/generated")));
    }
    Ok(prefixes.iter().map(|(from, to)| format!("--remap-path-prefix={from}={to}")).collect())
}
