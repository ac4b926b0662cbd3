//! `kptrace ports` on this machine.

use std::{
    io::{self, BufWriter, Write},
    process::ExitCode,
};

use anyhow::Result;
use host::logging;
use model::text;
use output::{ignore_closed_pipe, story::Look};

use crate::{
    cli::{Listing, ports::Ports},
    commands::ports::{self, Role, Survey, table},
};

pub async fn ports(flags: Ports) -> Result<ExitCode> {
    linux::node::container::warn_if_inside();
    let survey = Survey::take(&flags.sources).await?;
    survey.gaps.iter().for_each(|gap| log::warn!("{gap}"));
    let (roles, general) = (ports::roles(&survey, &flags.ports), ports::general_notes(&survey));
    let mut out = BufWriter::new(io::stdout().lock());
    let written = match flags.output {
        Listing::Json => ports::json::write(&roles, &survey.node, &mut out),
        Listing::Text => {
            out.write_all(table::rows(&roles, &general, !flags.ports.is_empty(), Look::for_rows()).as_bytes())
        }
    };
    ignore_closed_pipe(written.and_then(|()| out.flush()))?;
    if roles.is_empty() && flags.output == Listing::Json {
        general.iter().for_each(|note| log::warn!("{}", note.summary));
    }
    tell_of_unused(&flags, &roles, &survey);
    Ok(ExitCode::SUCCESS)
}

fn tell_of_unused(flags: &Ports, roles: &[Role], survey: &Survey) {
    let read =
        [Some("sockets"), survey.rules.as_ref().map(|_| "rules"), survey.cluster.catalog.as_ref().map(|_| "Services")];
    let read = text::list(read.into_iter().flatten());
    for range in flags.ports.iter().filter(|range| !roles.iter().any(|role| role.is_in(range))) {
        let ports = match (range.start(), range.end()) {
            (first, last) if first == last => format!("port {first}"),
            (first, last) => format!("a port in {first}-{last}"),
        };
        logging::say(&format!("none of the {read} has {ports}"));
    }
}
