//! The host's side: boots the machine and passes on what it prints.

use std::{
    env,
    ffi::OsString,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

use super::INSIDE;
use crate::{
    cluster::ControlPlane,
    host::{self, FILES, Process},
    wait, watch,
};

/// The directories that `cargo xtask vm` has filled.
const KERNEL: &str = "KPTRACE_VM_KERNEL";
const QEMU: &str = "KPTRACE_VM_QEMU";

/// A machine that prints nothing for this long is stuck.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);

pub fn is_wanted() -> bool {
    env::var_os(KERNEL).is_some()
}

/// Runs this program, with its arguments, in the machine.
pub fn boot() -> Result<ExitCode> {
    let directory = |name| env::var_os(name).map(PathBuf::from).with_context(|| format!("{name} is not set"));
    let (kernel, qemu) = (directory(KERNEL)?, directory(QEMU)?);
    // QEMU runs beside the API server, where its network can reach nothing else.
    let control_plane = ControlPlane::take()?;
    let host = &control_plane.host;
    symlink(&kernel, host.file("kernel"))?;
    fs::write(host.file("job"), job()?.join("\0".as_ref()).as_encoded_bytes())?;

    let mut machine = host.spawn(&mut command(&qemu, &kernel)?)?;
    let ended = relay_output(&mut machine, &kernel.file_name().unwrap_or_default().to_string_lossy());
    let read = |name| String::from_utf8_lossy(&fs::read(host.file(name)).unwrap_or_default()).into_owned();
    let (console, status) = (read("console"), read("status"));
    let log = || format!("--- QEMU\n{}--- the machine's console\n{console}", machine.stderr_text());
    ended.with_context(log)?;
    ensure!(!["WARNING: CPU", "BUG:"].iter().any(|sign| console.contains(sign)), "the kernel complained\n{}", log());
    match status.trim() {
        "0" => Ok(ExitCode::SUCCESS),
        "" => bail!("the machine stopped before its tests ended\n{}", log()),
        _ => Ok(ExitCode::FAILURE),
    }
}

/// The arguments of `env`.
fn job() -> Result<Vec<OsString>> {
    let assign = |name: &str, value: OsString| [name.into(), value].join("=".as_ref());
    let mut words = vec![
        assign("--chdir", env::current_dir()?.into()),
        assign(INSIDE, "1".into()),
        assign("KPTRACE", watch::binary()?.into()),
    ];
    let kept = ["HOME", "KPTRACE_OLD_NFT"];
    words.extend(kept.into_iter().filter_map(|name| Some(assign(name, env::var_os(name)?))));
    words.push(env::current_exe()?.into());
    words.push("--color=never".into());
    words.extend(env::args_os().skip(1));
    Ok(words)
}

fn command(qemu: &Path, kernel: &Path) -> Result<Command> {
    let mut command = host::command(qemu.join("usr/bin/qemu-system-x86_64"))?;
    let libraries = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|directory| qemu.join(directory));
    command.env("LD_LIBRARY_PATH", env::join_paths(&libraries)?).env("QEMU_MODULE_DIR", libraries[0].join("qemu"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        command.arg("-L").arg(qemu.join(firmware));
    }
    command
        .args(["-nodefaults", "-display", "none", "-no-reboot", "-m", "2G", "-accel", "tcg", "-cpu", "Nehalem"])
        // The machine's clock counts instructions, so its timeouts hold however slow or busy the host is.
        .args(["-icount", "shift=0"])
        .args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"])
        .args(["-netdev", "user,id=host,ipv6=off", "-device", "virtio-net-pci,netdev=host,romfile="])
        .args(["-serial", &format!("file:{FILES}/console"), "-serial", "file:/dev/stdout"])
        .args(["-serial", &format!("file:{FILES}/status")])
        .arg("-kernel")
        .arg(kernel.join("vmlinuz"))
        .arg("-initrd")
        .arg(kernel.join("initrd"))
        // With fixed addresses, QEMU translates a program once and not each time that it starts.
        .args(["-append", "console=ttyS0 loglevel=5 panic=-1 norandmaps mitigations=off cryptomgr.notests"]);
    Ok(command)
}

fn relay_output(machine: &mut Process, label: &str) -> Result<()> {
    let (mut printed, mut last_output) = (0, Instant::now());
    wait::within(Duration::MAX, "the machine", || {
        let has_ended = machine.ensure_running().is_err();
        for line in &machine.stdout()[printed..] {
            println!("{label}: {}", line.text);
            (printed, last_output) = (printed + 1, line.read_at);
        }
        ensure!(last_output.elapsed() < LONGEST_SILENCE, "the machine has been silent for {LONGEST_SILENCE:?}");
        Ok(has_ended.then_some(()))
    })
}
