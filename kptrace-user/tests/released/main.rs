//! What the first release gave, this one must still give. `docs/contributing/lab.md` describes the stored files.
//!
//! These tests run the binary as a user does, with no root and no cluster. If one fails, mend kptrace
//! and not the files: users have such files, and programs that read such output.

mod compare;
mod interface;
mod outputs;

use std::{
    path::Path,
    process::{Command, Output, Stdio},
};

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/released");

fn stored(name: &str) -> String {
    std::fs::read_to_string(Path::new(STORED).join(name)).unwrap()
}

fn kptrace(directory: &Path, arguments: &[impl AsRef<str>]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kptrace"));
    command.args(arguments.iter().map(AsRef::as_ref)).current_dir(directory).stdin(Stdio::null());
    command.output().unwrap()
}
