//! A process on a host, with its output, killed when dropped.

use std::{
    io::{BufRead, BufReader, Read},
    process::{Child, ExitStatus},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::Host;
use crate::wait;

pub struct Process {
    child: Child,
    stdout: Stream,
    stderr: Stream,
    _host: Host,
}

#[derive(Clone)]
pub struct Line {
    pub text: String,
    pub read_at: Instant,
}

impl Process {
    pub(super) fn new(mut child: Child, host: Host) -> Result<Self> {
        let stdout = Stream::collect(child.stdout.take().context("stdout is not piped")?);
        let stderr = Stream::collect(child.stderr.take().context("stderr is not piped")?);
        Ok(Self { child, stdout, stderr, _host: host })
    }

    /// The process ID as the lab's owner sees it, not as the host does.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// A field of `/proc/PID/status`, such as `VmHWM`, in MiB.
    pub fn memory(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let line = status.lines().find_map(|line| line.strip_prefix(field)).context("no such field")?;
        Ok(line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<f64>()? / 1024.0)
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        self.ensure_running()?;
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(_) => bail!("the process ended early, {}\n{}", self.wait()?, self.log()),
            None => Ok(()),
        }
    }

    /// Waits for the exit and for the end of the output.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait::until("the process to exit", || {
            let drained = self.stdout.reader.is_finished() && self.stderr.reader.is_finished();
            Ok(self.child.try_wait()?.filter(|_| drained))
        })
    }

    /// As [`Self::wait`], with the moment of the exit. That one looks too seldom to time a process by.
    pub fn wait_timed(&mut self) -> Result<(ExitStatus, Instant)> {
        let started = Instant::now();
        while self.child.try_wait()?.is_none() {
            ensure!(started.elapsed() < wait::PATIENCE, "the process did not exit in {:?}", wait::PATIENCE);
            thread::sleep(Duration::from_millis(1));
        }
        let ended = Instant::now();
        Ok((self.wait()?, ended))
    }

    /// Waits for a line of stderr that contains `text`.
    pub fn wait_for_stderr(&mut self, text: &str) -> Result<Line> {
        wait::until(&format!("`{text}` on stderr"), || {
            let closed = self.stderr.reader.is_finished();
            let line = self.stderr().into_iter().find(|line| line.text.contains(text));
            if line.is_none() && closed {
                bail!("the process ended without saying `{text}`, {}", self.wait()?);
            }
            Ok(line)
        })
        .with_context(|| self.log())
    }

    pub fn stdout(&self) -> Vec<Line> {
        self.stdout.lines()
    }

    pub fn stderr(&self) -> Vec<Line> {
        self.stderr.lines()
    }

    pub fn stdout_text(&self) -> String {
        self.stdout.text()
    }

    pub fn stderr_text(&self) -> String {
        self.stderr.text()
    }

    /// Everything printed so far, for an error message.
    pub fn log(&self) -> String {
        format!("--- stderr\n{}--- stdout\n{}", self.stderr_text(), self.stdout_text())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the process is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

struct Stream {
    lines: Arc<Mutex<Vec<Line>>>,
    reader: JoinHandle<()>,
}

impl Stream {
    fn collect(pipe: impl Read + Send + 'static) -> Self {
        let lines = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&lines);
        let reader = thread::spawn(move || {
            for bytes in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
                let text = String::from_utf8_lossy(&bytes).into_owned();
                let line = Line { text, read_at: Instant::now() };
                sink.lock().expect("no holder panics").push(line);
            }
        });
        Self { lines, reader }
    }

    fn lines(&self) -> Vec<Line> {
        self.lines.lock().expect("no holder panics").clone()
    }

    fn text(&self) -> String {
        self.lines().into_iter().map(|line| line.text + "\n").collect()
    }
}
