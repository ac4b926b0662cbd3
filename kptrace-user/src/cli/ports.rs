//! `kptrace ports`.

use std::{
    io::{self, BufWriter, Write},
    ops::RangeInclusive,
    process::ExitCode,
};

use anyhow::Result;
use host::logging;
use kubernetes::Sources;
use model::text;
use output::{ignore_closed_pipe, story::Look};

use super::{Listing, values};
use crate::commands::ports::{self, Role, Survey, table};

#[derive(clap::Args)]
#[command(after_help = "Needs no eBPF. Without root or the API server it shows what it can, and says what is missing.")]
pub struct Ports {
    /// Explain every role of these ports or ranges [default: list all that this node serves]
    #[arg(value_name = "PORT", value_parser = values::ports, value_delimiter = ',')]
    ports: Vec<RangeInclusive<u16>>,
    /// How to show them
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Listing,
    #[command(flatten)]
    sources: Sources,
}

impl Ports {
    pub async fn run(self) -> Result<ExitCode> {
        linux::node::container::warn_if_inside();
        let survey = Survey::take(&self.sources).await?;
        survey.gaps.iter().for_each(|gap| log::warn!("{gap}"));
        let (roles, general) = (ports::roles(&survey, &self.ports), ports::general_notes(&survey));
        let mut out = BufWriter::new(io::stdout().lock());
        let written = match self.output {
            Listing::Json => ports::json::write(&roles, &survey.node, &mut out),
            Listing::Text => out.write_all(table::rows(&roles, &general, !self.ports.is_empty(), look()).as_bytes()),
        };
        ignore_closed_pipe(written.and_then(|()| out.flush()))?;
        if roles.is_empty() && self.output == Listing::Json {
            general.iter().for_each(|note| log::warn!("{}", note.summary));
        }
        self.tell_of_unused(&roles, &survey);
        Ok(ExitCode::SUCCESS)
    }

    fn tell_of_unused(&self, roles: &[Role], survey: &Survey) {
        let read = [
            Some("sockets"),
            survey.rules.as_ref().map(|_| "rules"),
            survey.cluster.catalog.as_ref().map(|_| "Services"),
        ];
        let read = text::list(read.into_iter().flatten());
        for range in self.ports.iter().filter(|range| !roles.iter().any(|role| role.is_in(range))) {
            let ports = match (range.start(), range.end()) {
                (first, last) if first == last => format!("port {first}"),
                (first, last) => format!("a port in {first}-{last}"),
            };
            logging::say(&format!("none of the {read} has {ports}"));
        }
    }
}

/// In a pipe each row stays on one line, for `grep` and for monitoring systems.
pub(super) fn look() -> Look {
    let look = Look::for_stdout();
    if output::story::terminal_columns().is_some() { look } else { Look { width: usize::from(u16::MAX), ..look } }
}
