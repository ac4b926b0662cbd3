//! `kptrace check`.

use std::{
    env,
    io::{self, BufWriter, Write},
    ops::RangeInclusive,
    process::ExitCode,
    time::Duration,
};

use host::logging;
use kubernetes::Sources;
use linux::evidence::Evidence;
use model::{check::State, facts::ObjectName};
use output::{ignore_closed_pipe, job_control};

use super::{Listing, nodes::Nodes, ports::look, values};
use crate::commands::{
    agent::request,
    check::{self, Checkup, Options, cluster, plugin},
    watch::Selection,
};

#[derive(clap::Args)]
#[command(after_help = "With no selection, every TCP NodePort is checked. Without root, use --local-only.\n\
    With --all-nodes, the nodes connect to each other's NodePorts, and the node, pod or Service at fault is named.\n\
    Exit status: 0 OK, 1 warning, 2 critical, 3 unknown or bad usage.")]
pub struct Check {
    /// A NodePort, or a range; repeatable
    #[arg(short, long, value_name = "N", value_parser = values::ports, value_delimiter = ',')]
    port: Vec<RangeInclusive<u16>>,
    /// A Service's NodePorts, or its ClusterIP if it has none; repeatable
    #[arg(short, long, value_name = "NS/NAME", value_delimiter = ',')]
    service: Vec<ObjectName>,
    /// Judge only a connection from this node, which skips PREROUTING and FORWARD
    #[arg(long, conflicts_with = "all_nodes")]
    local_only: bool,
    // The kernel gives up on a neighbour after three seconds, and only then names that cause.
    /// How long a connection may take
    #[arg(short, long, value_name = "TIME", value_parser = values::duration, default_value = "4s")]
    timeout: Duration,
    /// How to show the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Listing,
    #[command(flatten)]
    nodes: Nodes,
    #[command(flatten)]
    sources: Sources,
    #[command(flatten)]
    evidence: Evidence,
}

impl Check {
    pub async fn run(self) -> ExitCode {
        let Self { port: ports, service: services, local_only, timeout, output, nodes, sources, evidence } = self;
        job_control::never_stop_for_the_terminal();
        let impossible = |error: anyhow::Error| Checkup::impossible(format!("{error:#}"));
        match nodes.reach(Vec::new(), &sources) {
            Ok(None) => {}
            Ok(Some(_)) if local_only => {
                return conclude(&Checkup::impossible("--local-only is for a node".into()), output);
            }
            Ok(Some(reach)) => {
                let request = request::new(Selection { ports, services, ..Selection::default() }, &evidence);
                return match cluster::run(&reach, request, timeout).await {
                    Ok(grid) => write(grid.state, |out| match output {
                        Listing::Json => cluster::json::write(&grid, out),
                        Listing::Text => out.write_all(cluster::text::text(&grid, look()).as_bytes()),
                    }),
                    Err(error) => conclude(&impossible(error), output),
                };
            }
            Err(error) => return conclude(&impossible(error), output),
        }
        let checkup =
            check::run(Options { ports, services, timeout, is_local_only: local_only, sources, evidence }).await;
        conclude(&checkup.unwrap_or_else(impossible), output)
    }
}

/// Whether the command line, which may not parse, asks for `check`. No flag before a command takes a value.
pub fn is_asked_for() -> bool {
    env::args_os().skip(1).find(|word| !word.as_encoded_bytes().starts_with(b"-")).is_some_and(|word| word == "check")
}

/// A monitoring system reads only stdout, and would take clap's own status for "critical".
pub fn refuse_usage(error: &clap::Error) -> ExitCode {
    let _ = error.print();
    let words = error.render().to_string();
    let reason = words.lines().next().unwrap_or_default().trim_start_matches("error: ");
    let is_json = env::args_os().any(|word| ["json", "-ojson", "--output=json"].iter().any(|it| word == *it));
    conclude(&Checkup::impossible(format!("bad usage: {reason}")), if is_json { Listing::Json } else { Listing::Text })
}

fn conclude(checkup: &Checkup, output: Listing) -> ExitCode {
    write(checkup.state, |out| match output {
        Listing::Json => check::json::write(checkup, out),
        Listing::Text => out.write_all(plugin::text(checkup, look()).as_bytes()),
    })
}

fn write(state: State, result: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> ExitCode {
    let mut out = BufWriter::new(io::stdout().lock());
    let written = ignore_closed_pipe(result(&mut out).and_then(|()| out.flush()));
    let state =
        written.inspect_err(|error| logging::say(&format!("error: {error:#}"))).map_or(State::Unknown, |()| state);
    state.exit_status().into()
}
