//! The symptoms of the manual. Each is a file in `tests/symptoms`: a fault, and the command that finds it.

use std::fs;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::{
    Lab,
    cluster::Mode,
    host,
    scenario::{Stage, Step, pattern::require_words},
    wait, watch,
};

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/symptoms");
/// The pages that show their output, from the workspace's root.
pub const PAGES: [&str; 2] = ["README.md", "docs/symptoms.md"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Symptom {
    #[serde(skip)]
    pub name: String,
    setup: Vec<Step>,
    /// kptrace's arguments, on master1.
    pub command: String,
    /// What is done while a watch runs.
    pub client: Option<Client>,
    /// Words that the output has, in the lab and in the manual alike.
    shows: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Client {
    pub from: String,
    /// The arguments of `lab connect`.
    pub connect: String,
}

impl Symptom {
    pub fn all() -> Result<Vec<Self>> {
        let load = |entry: std::io::Result<fs::DirEntry>| {
            let path = entry?.path();
            let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            Ok(Self {
                name,
                ..toml::from_str(&fs::read_to_string(&path)?).with_context(|| path.display().to_string())?
            })
        };
        let mut all = fs::read_dir(DIRECTORY)?.map(load).collect::<Result<Vec<_>>>()?;
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }

    pub fn named(name: &str) -> Result<Self> {
        let all = Self::all()?;
        let names = Vec::from_iter(all.iter().map(|symptom| symptom.name.as_str())).join(", ");
        all.into_iter().find(|symptom| symptom.name == name).with_context(|| format!("the symptoms are {names}"))
    }

    pub fn set_up(&self, mode: Mode) -> Result<Stage> {
        Stage::build(Lab::start(mode)?, &self.setup)
    }

    /// The command and what it prints, in a lab of its own.
    pub fn transcript(&self) -> Result<String> {
        let stage = self.set_up(Mode::default())?;
        let mut process = stage.lab.master1().spawn(watch::kptrace()?.args(self.command.split(' ')))?;
        if let Some(Client { from, connect }) = &self.client {
            process.wait_for_stderr(watch::READY)?;
            let mut client = host::command(host::lab_binary()?)?;
            stage.lab.network.host(from)?.spawn(client.arg("connect").args(connect.split(' ')))?.wait()?;
            // A summary is printed only at the end.
            let has_all =
                || Ok((self.command.contains("--summary") || self.check(&process.stdout_text()).is_ok()).then_some(()));
            wait::until("the output", has_all).with_context(|| process.log())?;
            watch::conclude_text(&mut process, "")?;
        } else {
            process.wait()?;
        }
        self.check(&process.stdout_text()).with_context(|| process.log())?;
        Ok(format!("{}\n{}\n", self.prompt(), process.stdout_text().trim_end()))
    }

    fn prompt(&self) -> String {
        format!("$ sudo kptrace {}", self.command)
    }

    fn check(&self, output: &str) -> Result<()> {
        require_words(output, &Vec::from_iter(self.shows.iter().map(String::as_str)))
    }

    /// Where `page` has its transcript, if it does.
    pub fn place_in(&self, page: &str) -> Option<std::ops::Range<usize>> {
        let opening = format!("<!-- symptom: {} -->\n```console\n", self.name);
        let start = page.find(&opening)? + opening.len();
        Some(start..start + page[start..].find("```")?)
    }

    /// Requires a page's transcript to be of today's command, and to have what the lab's must have.
    pub fn check_shown(&self, transcript: &str) -> Result<()> {
        require_words(transcript, &[&self.prompt()]).and_then(|()| self.check(transcript))
    }
}
