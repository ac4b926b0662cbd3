//! Builds the kernel programs into the object that is committed, so that users need no linker.

use std::env;

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{install, product, reproducible};

pub const TARGET: &str = "bpfel-unknown-none";
const OBJECT: &str = "kptrace-user/crates/linux/src/probes/kptrace.bpf.o";

/// Another compiler gives another object, so the committed one is tied to this version.
const RUST_VERSION: &str = "1.95.0";

pub fn update(sh: &Shell) -> Result<()> {
    let object = build(sh)?;
    // Rewriting an unchanged object would make cargo rebuild the binary that embeds it.
    if !is_committed(sh, &object) {
        sh.write_file(OBJECT, &object)?;
    }
    eprintln!("{OBJECT}: {} bytes", object.len());
    Ok(())
}

pub fn check(sh: &Shell) -> Result<()> {
    ensure!(is_committed(sh, &build(sh)?), "{OBJECT} differs from its source: run `cargo xtask ebpf`");
    eprintln!("{OBJECT} matches its source");
    Ok(())
}

pub fn clippy(sh: &Shell) -> Result<()> {
    // Clippy builds `core` too, and a later build reuses that.
    Ok(reproducible::wrap(cargo(sh, "clippy")?)?.args(["--", "-D", "warnings"]).run()?)
}

fn is_committed(sh: &Shell, object: &[u8]) -> bool {
    sh.read_binary_file(OBJECT).is_ok_and(|committed| committed == object)
}

fn build(sh: &Shell) -> Result<Vec<u8>> {
    let version = cmd!(sh, "rustc --version").read()?;
    ensure!(
        version.split(' ').nth(1) == Some(RUST_VERSION),
        "the eBPF object is built with Rust {RUST_VERSION}, and this is {version}: \
         use `cargo +{RUST_VERSION} xtask`"
    );
    reproducible::wrap(cargo(sh, "build")?)?.run()?;
    let linked = product::target_directory()?.join(TARGET).join("ebpf/kptrace-programs");
    let stripped = linked.with_extension("o");
    // The linker has made the BTF by now, so the DWARF is dead weight.
    let objcopy = format!("llvm-objcopy-{}", install::LLVM);
    cmd!(sh, "{objcopy} --strip-debug {linked} {stripped}").quiet().run()?;
    Ok(sh.read_binary_file(stripped)?)
}

fn cargo<'a>(sh: &'a Shell, subcommand: &str) -> Result<Cmd<'a>> {
    let path = env::var_os("PATH").context("PATH is not set")?;
    let path = env::join_paths([install::bpf_linker(sh)?].into_iter().chain(env::split_paths(&path)))?;
    let version = cmd!(sh, "rustc --version").read()?;
    let source = install::rust_source(sh, version.split(' ').nth(1).context("no Rust version")?)?;
    // The programs read no registers, so the architecture only selects aya's type definitions.
    let architecture = r#"--cfg=bpf_target_arch="x86_64""#;
    // Otherwise a structure is zeroed by a call to a loop over its bytes, which costs time and stack.
    let inline_memset = "-Clink-arg=--disable-expand-memcpy-in-order";
    let flags = [architecture, "-Clink-arg=--btf", inline_memset].join("\x1f");
    Ok(cmd!(sh, "cargo {subcommand} --package kptrace-ebpf --bin kptrace-programs")
        .args(["--features", "programs", "--profile", "ebpf", "--target", TARGET, "-Zbuild-std=core"])
        .env("PATH", path)
        // The BPF target has no prebuilt `core`, and building it is an unstable cargo feature.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", source)
        .env("CARGO_ENCODED_RUSTFLAGS", flags)
        .env("CARGO_INCREMENTAL", "0"))
}
