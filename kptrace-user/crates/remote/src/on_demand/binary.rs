//! Chooses the program that a node is sent.

use std::{
    env, fs,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, bufread::GzEncoder};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use model::report::NodeProblem;
use object::{
    Architecture, Endianness, Object, elf,
    read::elf::{ElfFile64, ProgramHeader},
};

use crate::{Post, Trouble};

const MAX_MEBIBYTES: u64 = 384;
pub const WAY_OUT: &str =
    "Give --agent-binary a static kptrace for Linux, as `cargo xtask dist` builds it, or install the DaemonSet";

pub struct Binary {
    /// It is packed while the pods start.
    pub gzipped: Shared<BoxFuture<'static, Arc<[u8]>>>,
    /// As Go names it.
    architecture: &'static str,
    is_static: bool,
}

/// With no paths, this program, if Linux can run it.
pub fn read_all(paths: &[PathBuf]) -> Result<Vec<Binary>> {
    if paths.is_empty() {
        return Vec::from_iter(cfg!(target_os = "linux").then(|| read(&env::current_exe()?))).into_iter().collect();
    }
    paths.iter().map(|path| read(path)).collect()
}

fn read(path: &Path) -> Result<Binary> {
    let unreadable = || format!("cannot read {}", path.display());
    let file = fs::metadata(path).with_context(unreadable)?;
    ensure!(file.is_file(), "{} is not a file", path.display());
    ensure!(file.len() <= MAX_MEBIBYTES << 20, "{} is larger than the limit of {MAX_MEBIBYTES} MiB", path.display());
    let bytes = fs::read(path).with_context(unreadable)?;
    let file = ElfFile64::<Endianness>::parse(&*bytes).ok();
    let file = file
        .with_context(|| format!("{} is not a 64-bit Linux program; unpack it if it is an archive", path.display()))?;
    let architecture = match file.architecture() {
        Architecture::X86_64 => "amd64",
        Architecture::Aarch64 => "arm64",
        _ => "another architecture",
    };
    let is_static = file.elf_program_headers().iter().all(|header| header.p_type(file.endian()) != elf::PT_INTERP);
    let packing = tokio::task::spawn_blocking(move || {
        let mut packed = Vec::new();
        GzEncoder::new(&*bytes, Compression::new(3)).read_to_end(&mut packed).map(|_| packed)
    });
    // Reading from memory cannot fail.
    let gzipped = packing.map(|packed| packed.ok().and_then(Result::ok).unwrap_or_default().into()).boxed().shared();
    Ok(Binary { gzipped, architecture, is_static })
}

pub fn for_node<'a>(binaries: &'a [Binary], post: &Post) -> Result<&'a Binary, Trouble> {
    let wanted = post.system.as_ref().map_or("unknown", |system| &system.architecture);
    binaries.iter().find(|binary| binary.architecture == wanted).ok_or_else(|| {
        let own = binaries.first().map_or(env::consts::OS, |binary| binary.architecture);
        Trouble::new(NodeProblem::NoAgent, format!("it is Linux on {wanted}, and this kptrace is for {own}. {WAY_OUT}"))
    })
}

/// What `cargo install` builds needs glibc, in a version no older than its own machine's.
pub fn stock_image(binaries: &[Binary]) -> &'static str {
    if binaries.iter().all(|binary| binary.is_static) { "busybox:1.37" } else { "debian:stable-slim" }
}
