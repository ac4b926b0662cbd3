//! A JSON watch that writes to a file, for more records than this process should hold.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    io::{BufRead, BufReader},
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use serde::Deserialize;

use crate::{
    host::{self, Host, Process},
    watch,
};

pub struct Stream {
    pub process: Process,
    path: PathBuf,
}

#[derive(Default)]
pub struct Tally {
    /// The last outcomes of the attempts that were shown, counted.
    pub outcomes: HashMap<String, u64>,
    /// Each attempt that had a cause in any revision, with the last such cause.
    pub failures: Vec<(Client, Cause)>,
    /// Shown or not.
    pub attempts: u64,
    pub lost: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Client {
    pub ip: IpAddr,
    pub port: u16,
}

#[derive(Debug, Deserialize)]
pub struct Cause {
    pub code: String,
    pub summary: String,
}

#[derive(Deserialize)]
struct Record {
    id: Option<String>,
    outcome: Option<String>,
    client: Option<Client>,
    cause: Option<Cause>,
    attempts: Option<u64>,
    lost: Option<BTreeMap<String, u64>>,
}

impl Stream {
    pub fn start(host: &Host, flags: &str) -> Result<Self> {
        Self::of_build(&watch::binary()?, host, flags)
    }

    pub fn of_build(binary: &Path, host: &Host, flags: &str) -> Result<Self> {
        let script = format!("exec \"$0\" watch --output json {flags} > ~/stream.json");
        let mut process = host.spawn(host::command("sh")?.args(["-c", &script]).arg(binary))?;
        process.wait_for_stderr(watch::READY)?;
        Ok(Self { process, path: host.file("stream.json") })
    }

    pub fn stop(mut self) -> Result<Tally> {
        self.process.signal(Signal::TERM)?;
        ensure!(self.process.wait()?.success(), "kptrace failed\n{}", self.process.log());
        let (mut outcomes, mut failures, mut tally) = (HashMap::new(), HashMap::new(), Tally::default());
        for line in BufReader::new(File::open(&self.path)?).lines() {
            let record: Record = serde_json::from_str(&line?)?;
            failures.extend(record.id.clone().zip(record.client.zip(record.cause)));
            outcomes.extend(record.id.zip(record.outcome));
            // The last record that has any is the end's, with the totals.
            tally.lost = record.lost.unwrap_or(tally.lost);
            tally.attempts = record.attempts.unwrap_or(tally.attempts);
        }
        outcomes.into_values().for_each(|outcome| *tally.outcomes.entry(outcome).or_default() += 1);
        tally.failures = failures.into_values().collect();
        fs::remove_file(&self.path)?;
        Ok(tally)
    }
}

impl Tally {
    pub fn reported(&self) -> u64 {
        self.outcomes.values().sum()
    }

    pub fn lost(&self, kind: &str) -> u64 {
        self.lost.get(kind).copied().unwrap_or(0)
    }
}
