//! A watch that cannot start says why on stderr, and exits with the right status.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use kptrace_lab::{
    Lab,
    cluster::Mode,
    host::{self, Host},
    watch::{self, READY},
};

use crate::support::*;

tests![not_root, bad_flags, bad_files, unknown_service];

const FAILED: i32 = 1;
const BAD_USAGE: i32 = 2;

fn require_failure(host: &Host, command: &mut Command, code: i32, word: &str) -> Result<()> {
    let mut process = host.spawn(command)?;
    let status = process.wait();
    let (stderr, args) = (process.stderr_text(), command.get_args().collect::<Vec<_>>());
    let story = format!("{args:?}: {status:?}\n{}", process.log());
    ensure!(status.is_ok_and(|status| status.code() == Some(code)), "expected status {code} from {story}");
    ensure!(stderr.contains(word), "expected `{word}` from {story}");
    ensure!(!stderr.contains(READY) && !stderr.contains("panicked"), "expected a plain error from {story}");
    ensure!(process.stdout().is_empty(), "expected no data from {story}");
    Ok(())
}

fn not_root() -> Result<()> {
    let host = Host::new("master1")?;
    // The checkout may be closed to other users.
    fs::copy(watch::binary()?, host.file("bin/kptrace"))?;
    let mut command = host::command("setpriv")?;
    command.args(["--reuid=65534", "--regid=65534", "--clear-groups", "kptrace", "watch", "--no-api"]).args(PORT);
    require_failure(&host, &mut command, FAILED, "root")
}

fn bad_flags() -> Result<()> {
    let host = Host::new("master1")?;
    for [flag, value] in [
        ["--no-such-flag", "1"],
        ["--port", "http"],
        ["--port", "70000"],
        ["--port", "32767-30000"],
        ["--from", "10.0.0.0/33"],
        ["--to", "master1"],
        ["--service", "a/b/c"],
        ["--duration", "soon"],
        ["--count", "many"],
        ["--output", "xml"],
    ] {
        require_failure(&host, watch::kptrace()?.args(["watch", "--no-api", flag, value]), BAD_USAGE, flag)?;
    }
    Ok(())
}

fn bad_files() -> Result<()> {
    let host = Host::new("master1")?;
    fs::write(host.file("garbled"), "items: [{unclosed\n")?;
    for flag in ["--services", "--kubeconfig"] {
        for file in ["/run/lab/absent", "/run/lab/garbled"] {
            require_failure(&host, watch::kptrace()?.args(["watch", flag, file]).args(PORT), FAILED, file)?;
        }
    }
    Ok(())
}

fn unknown_service() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    let name = "kube-system/no-such-service";
    require_failure(lab.master1(), watch::kptrace()?.args(["watch", "--service", name]), FAILED, name)
}
