//! `kptrace replay`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use output::{Feed, Format, Gate, Origin};

#[derive(clap::Args)]
pub struct Replay {
    /// Recordings made with `watch --write`, in which each attempt is joined across nodes; - is standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    gate: Gate,
    /// How to show attempts
    #[arg(short, long, value_name = "FORMAT", help_heading = "Output")]
    output: Option<Format>,
}

impl Replay {
    pub async fn run(self) -> Result<ExitCode> {
        let format = Format::choose(self.output)?;
        let mut replay = recording::Replay::default();
        self.files.iter().try_for_each(|path| replay.add_file(path))?;
        let origin = if replay.is_of_one_node() { Origin::Replay } else { Origin::ClusterReplay };
        let mut feed = Feed::start(self.gate, format, origin, false)?;
        while let Some(record) = replay.next() {
            if !feed.send(record) {
                break;
            }
            if feed.is_full() {
                replay.stop();
            }
        }
        feed.close().await?;
        replay.into_result().map(|()| ExitCode::SUCCESS)
    }
}
