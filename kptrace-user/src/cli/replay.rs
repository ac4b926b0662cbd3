//! `kptrace replay`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use client::{
    names::Named,
    replay::{Filter, Selection, When},
};
use jiff::{Timestamp, tz::TimeZone};
use model::report::CauseCode;
use output::{Feed, Format, Gate, Origin};

use super::{selection::SelectionFlags, values};

#[derive(clap::Args)]
#[command(mut_arg("selector", |flag| flag.hide(true)))]
#[command(mut_arg("namespace", |flag| flag.help("The namespace of the names in other flags. By itself, it selects all its Services")))]
pub struct Replay {
    /// Recordings made with `watch --write`; - is standard input. Give one from each node to follow attempts across them
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    selection: SelectionFlags,
    /// Only from this time on: 03:10, "2026-03-01 03:10", or how long ago, such as 10m
    #[arg(long, value_name = "TIME", help_heading = "Selection")]
    since: Option<When>,
    /// Only up to this time
    #[arg(long, value_name = "TIME", help_heading = "Selection")]
    until: Option<When>,
    /// Only attempts with this cause, such as firewall-drop; repeatable
    #[arg(long, value_name = "CODE", value_parser = values::cause, value_delimiter = ',', help_heading = "Selection")]
    cause: Vec<CauseCode>,
    #[command(flatten)]
    gate: Gate,
    /// How to show attempts
    #[arg(short, long, value_name = "FORMAT", help_heading = "Output")]
    output: Option<Format>,
}

impl Replay {
    pub async fn run(self) -> Result<ExitCode> {
        let format = Format::choose(self.output, &self.gate)?;
        let mut replay = recording::Replay::default();
        self.files.iter().try_for_each(|path| replay.add_file(path))?;
        let origin = if replay.is_of_one_node() { Origin::Replay } else { Origin::ClusterReplay };
        let gate = self.gate.clone();
        let mut filter = Filter::new(self.into_selection(replay.start().unwrap_or_default())?)?;
        let mut feed = Feed::start(gate, format, origin, false)?;
        filter.iter().for_each(|filter| feed.tell_narrowing(filter.narrowing()));
        while let Some(record) = replay.next() {
            if filter.as_mut().is_none_or(|filter| filter.passes(&record)) && !feed.send(record) {
                break;
            }
            if feed.is_full() {
                replay.stop();
            }
        }
        feed.close().await?;
        match filter {
            Some(filter) if filter.has_skipped_counts => {
                log::warn!("the attempts that were only counted are left out, since their clients were not recorded")
            }
            Some(filter) if !filter.has_passed_any => {
                host::logging::say(&format!("no attempt is selected by: {}", filter.narrowing().words.join("; ")))
            }
            _ => {}
        }
        replay.into_result().map(|()| ExitCode::SUCCESS)
    }

    fn into_selection(self, start: Timestamp) -> Result<Selection> {
        let resolve = |when: Option<When>, start| {
            let resolve = |when: When| when.resolve(start, Timestamp::now(), &TimeZone::system());
            when.map(|when| resolve(when).context("--since or --until is too far from now")).transpose()
        };
        let since = resolve(self.since, start)?;
        let until = resolve(self.until, since.unwrap_or(start))?;
        let SelectionFlags { port, protocol, service, namespace, from_pod, to_pod, selector, from, not_from, to } =
            self.selection;
        let namespace = namespace.map(Into::into);
        let named = Named { namespace, services: service, from_pods: from_pod, to_pods: to_pod, labels: selector };
        Ok(Selection { protocol, ports: port, named, from, not_from, to, causes: self.cause, since, until })
    }
}
