//! From a key press until the TUI has drawn its answer, while one thread opens connections as fast as it can.

use std::{
    fs::File,
    io::{Read, Write},
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use kptrace_lab::{Lab, cluster::Mode, host, wait, watch};
use rustix::pty::{self, OpenptFlags};

use super::tools::{Echo, RUNS, Spread, milliseconds};

/// A word that only the help page has.
const HELP: &str = "PgUp";
const ESCAPE: &[u8] = b"\x1b";
/// Not a multiple of the time between frames, so that keys fall anywhere in it.
const PAUSE: Duration = Duration::from_millis(283);

pub fn run() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let echo = Echo::add(&mut lab)?;
    let mut keyboard = File::from(pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?);
    pty::unlockpt(&keyboard)?;
    let terminal = pty::ptsname(&keyboard, Vec::new())?.into_string()?;
    let script = format!(
        "exec <>{terminal} >&0; stty cols 200 rows 50; exec \"$0\" watch --output tui --port {}",
        Echo::NODE_PORT
    );
    let process = lab.master1().spawn(host::command("sh")?.args(["-c", &script]).arg(watch::binary()?))?;

    let ((sender, drawn), mut screen) = (mpsc::channel(), keyboard.try_clone()?);
    thread::spawn(move || {
        let mut bytes = vec![0; 1 << 16];
        while let Ok(length @ 1..) = screen.read(&mut bytes) {
            let _ = sender.send(String::from_utf8_lossy(&bytes[..length]).into_owned());
        }
    });
    let await_word = |word: &str| -> Result<()> {
        let mut text = String::new();
        while !text.contains(word) {
            text += &drawn.recv_timeout(wait::PATIENCE).with_context(|| format!("no `{word}`\n{}", process.log()))?;
        }
        Ok(())
    };
    await_word("Waiting")?;

    let (is_done, started) = (AtomicBool::new(false), Instant::now());
    let connect = || {
        let mut going = (0..).take_while(|_| !is_done.load(Relaxed));
        going.try_fold(0.0, |count, _: u32| echo.connect().map(|_| count + 1.0))
    };
    let mut press = || {
        thread::sleep(PAUSE);
        let pressed = Instant::now();
        keyboard.write_all(b"?")?;
        await_word(HELP)?;
        let time = milliseconds(pressed.elapsed());
        keyboard.write_all(ESCAPE)?;
        Ok(time)
    };
    let (times, connections) = thread::scope(|scope| {
        let traffic = scope.spawn(|| lab.client().in_network(connect));
        let times: Result<Vec<f64>> = (0..RUNS).map(|_| press()).collect();
        is_done.store(true, Relaxed);
        (times, traffic.join().expect("connecting does not panic"))
    });
    let (times, rate) = (times?, connections? / started.elapsed().as_secs_f64());
    let (slowest, peak) = (times.iter().copied().fold(0.0, f64::max), process.memory("VmHWM")?);
    println!(
        "| Attempts a second | Milliseconds, median of {RUNS} (quartiles) | Slowest | Peak memory |\n|---|---|---|---|"
    );
    println!("| {rate:.0} | {} | {slowest:.1} | {peak:.0} MiB |", Spread::of(times));
    Ok(())
}
