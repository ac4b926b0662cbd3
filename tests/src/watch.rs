//! `kptrace watch` on a host. Every test starts it, and reads its records, through this module.

use std::{
    env,
    path::{self, PathBuf},
    process::Command,
    sync::LazyLock,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::Signal;
use serde_json::Value;

use crate::{
    host::{self, Host, Process},
    wait,
};

pub const READY: &str = "kptrace: watching";
/// Where tests have a watch write its recording.
pub const RECORDING: &str = "/run/lab/watch.kpt";
const WARNING: &str = "kptrace: warning:";

/// Several times the slowest verdict, which follows three seconds of unanswered ARP.
const VERDICT_PATIENCE: Duration = Duration::from_secs(15);

static SCHEMA: LazyLock<(boon::Schemas, boon::SchemaIndex)> = LazyLock::new(|| {
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    let published = serde_json::from_str(include_str!("../../docs/schema.json")).expect("the schema is JSON");
    compiler.enable_format_assertions();
    compiler.add_resource("urn:kptrace:schema", published).expect("the schema's name is a URI");
    let index = compiler.compile("urn:kptrace:schema", &mut schemas).expect("the schema is valid");
    (schemas, index)
});

/// The binary under test.
pub fn binary() -> Result<PathBuf> {
    let chosen = env::var_os("KPTRACE").context("set KPTRACE to the binary to test, or use `cargo xtask`")?;
    let path = path::absolute(chosen)?;
    ensure!(path.exists(), "KPTRACE names {}, which does not exist", path.display());
    Ok(path)
}

pub fn kptrace() -> Result<Command> {
    host::command(binary()?)
}

/// Starts `kptrace watch` with this `--output`, and returns once it is tracing.
pub fn spawn(host: &Host, output: &str, args: &[impl AsRef<str>]) -> Result<Process> {
    let mut command = kptrace()?;
    command.args(["watch", "--output", output]).args(args.iter().map(AsRef::as_ref));
    let mut process = host.spawn(&mut command)?;
    process.wait_for_stderr(READY)?;
    Ok(process)
}

/// Ends a text watch once it has printed `word`, and returns all that it printed.
pub fn conclude_text(process: &mut Process, word: &str) -> Result<String> {
    wait::within(VERDICT_PATIENCE, &format!("`{word}` in the report"), || {
        process.ensure_running()?;
        Ok(process.stdout_text().contains(word).then_some(()))
    })
    .with_context(|| process.log())?;
    process.signal(Signal::TERM)?;
    let status = process.wait()?;
    ensure!(status.success(), "kptrace ended with {status}\n{}", process.log());
    Ok(process.stdout_text())
}

/// A watch that writes JSON.
pub struct Watch {
    pub process: Process,
}

/// What a watch has written.
pub struct Output {
    pub records: Vec<Value>,
    pub stderr: String,
}

impl Watch {
    pub fn start(host: &Host, args: &[impl AsRef<str>]) -> Result<Self> {
        Ok(Self { process: spawn(host, "json", args)? })
    }

    /// Waits until `check` passes, since a later record may revise an earlier one.
    pub fn wait_until(&mut self, check: impl Fn(&Output) -> Result<()>) -> Result<()> {
        let mut verdict = Ok(());
        let waited = wait::within(VERDICT_PATIENCE, "kptrace", || {
            self.process.ensure_running()?;
            verdict = check(&self.output()?);
            Ok(verdict.is_ok().then_some(()))
        });
        waited.map_err(|error| self.explain(verdict.err().unwrap_or(error)))
    }

    /// Waits until `check` passes, ends the watch, and requires `check` of its last word too.
    pub fn conclude(mut self, check: impl Fn(&Output) -> Result<()>) -> Result<Output> {
        self.wait_until(&check)?;
        self.stop(Signal::TERM, check)
    }

    pub fn stop(mut self, signal: Signal, check: impl Fn(&Output) -> Result<()>) -> Result<Output> {
        self.process.signal(signal)?;
        self.finish(check)
    }

    /// Waits for the watch to exit, which it must do with status 0 and with output that passes `check`.
    pub fn finish(mut self, check: impl Fn(&Output) -> Result<()>) -> Result<Output> {
        let finished = self.process.wait().and_then(|status| {
            ensure!(status.success(), "kptrace ended with {status}");
            let output = self.output()?;
            ensure!(output.status("end").is_some(), "there is no `end` record");
            check(&output).context("after kptrace's exit")?;
            Ok(output)
        });
        finished.map_err(|error| self.explain(error))
    }

    pub fn output(&self) -> Result<Output> {
        Output::of(&self.process)
    }

    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        anyhow!("{error:#}\n{}", self.process.log())
    }
}

/// Runs `kptrace replay`, which must succeed, and returns the process for its output.
pub fn replay(host: &Host, args: &[&str]) -> Result<Process> {
    let mut process = host.spawn(kptrace()?.arg("replay").args(args))?;
    let status = process.wait()?;
    ensure!(status.success(), "replay ended with {status}\n{}", process.log());
    Ok(process)
}

pub fn parse(line: &str) -> Result<Value> {
    let record: Value = serde_json::from_str(line).with_context(|| format!("not JSON: {line}"))?;
    ensure!(record["schema"] == 1, "not schema 1: {line}");
    let is_attempt = record["type"] == "attempt" && record["id"].is_string();
    ensure!(is_attempt || record["type"] == "status", "neither an attempt nor a status: {line}");
    Ok(record)
}

impl Output {
    pub fn of(process: &Process) -> Result<Self> {
        let records = process.stdout().into_iter().map(|line| parse(&line.text)).collect::<Result<_>>()?;
        Ok(Self { records, stderr: process.stderr_text() })
    }

    /// Requires every record to be valid by `docs/schema.json`.
    pub fn require_schema(&self) -> Result<()> {
        let (schemas, index) = &*SCHEMA;
        let validate = |record| schemas.validate(record, *index).map_err(|error| anyhow!("{error:#}\nin {record}"));
        self.records.iter().try_for_each(validate)
    }

    /// Requires the host's [`RECORDING`] to replay as exactly these records.
    pub fn require_same_replay(&self, host: &Host) -> Result<()> {
        let replayed = Self::of(&replay(host, &[RECORDING, "--output", "json"])?)?;
        for (live, again) in self.records.iter().zip(&replayed.records) {
            ensure!(live == again, "the replay differs\n--- live\n{live}\n--- replayed\n{again}");
        }
        let (live, again) = (self.records.len(), replayed.records.len());
        ensure!(live == again, "the watch wrote {live} records, and its replay {again}\n{}", replayed.stderr);
        Ok(())
    }

    /// The latest record of each attempt, in the order in which the attempts were first reported.
    pub fn attempts(&self) -> Vec<&Value> {
        let mut latest: Vec<&Value> = Vec::new();
        for record in self.records.iter().filter(|record| record["type"] == "attempt") {
            match latest.iter_mut().find(|known| known["id"] == record["id"]) {
                Some(known) => *known = record,
                None => latest.push(record),
            }
        }
        latest
    }

    pub fn only_attempt(&self) -> Result<&Value> {
        let attempts = self.attempts();
        ensure!(attempts.len() == 1, "expected one attempt, and there are {}", attempts.len());
        Ok(attempts[0])
    }

    /// `--count 1` ends at an attempt's first revision, so none may be sure of a cause that a later one takes back.
    pub fn require_no_cause_taken_back(&self) -> Result<()> {
        let last_words = self.attempts();
        for revision in self.records.iter().filter(|record| record["cause"]["certainty"] == "observed") {
            let is_kept =
                |last: &&Value| last["id"] == revision["id"] && last["cause"]["code"] == revision["cause"]["code"];
            ensure!(last_words.iter().any(is_kept), "an earlier revision was sure of another cause: {revision}");
        }
        Ok(())
    }

    pub fn status(&self, event: &str) -> Option<&Value> {
        self.records.iter().find(|record| record["type"] == "status" && record["event"] == event)
    }

    pub fn warnings(&self) -> Vec<&str> {
        self.stderr.lines().filter(|line| line.starts_with(WARNING)).collect()
    }
}
