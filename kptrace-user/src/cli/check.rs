//! `kptrace check`.

use std::{
    env,
    io::{self, Write},
    ops::RangeInclusive,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Result, ensure};
use host::{evidence::Evidence, logging};
use kubernetes::Sources;
use model::{check::State, facts::ObjectName, net::Protocol};
use output::{ignore_closed_pipe, job_control, story::Look};
use remote::Agents;
use wire::{
    Frozen,
    json::{check::Summary, write_record},
    protocol::Request,
};

use super::{
    Listing, here,
    nodes::{Nodes, with_evidence},
    values,
};

#[derive(clap::Args)]
#[command(
    after_help = "With no selection, every NodePort of the protocol is checked. Without root, use --local-only.\n\
    In UDP, a DNS Service gets a real query, and any other port is judged by its rules.\n\
    With --all-nodes, the nodes connect to each other's NodePorts, and the node, pod or Service at fault is named.\n\
    Exit status: 0 OK, 1 warning, 2 critical, 3 unknown or bad usage."
)]
pub struct Check {
    /// A NodePort, or a range; repeatable
    #[arg(short, long, value_name = "N", value_parser = values::ports, value_delimiter = ',')]
    pub port: Vec<RangeInclusive<u16>>,
    /// A Service's NodePorts, or its ClusterIP if it has none; repeatable
    #[arg(short, long, value_name = "NS/NAME", value_delimiter = ',')]
    pub service: Vec<ObjectName>,
    /// The protocol of the ports to check
    #[arg(long, value_name = "NAME", value_parser = values::protocol(), ignore_case = true, default_value = "tcp")]
    pub protocol: Protocol,
    /// Judge only a connection from this node, which skips PREROUTING and FORWARD
    #[arg(long, conflicts_with = "all_nodes")]
    pub local_only: bool,
    /// Also send each endpoint padded ICMP echoes, to find an MTU black hole
    #[arg(long)]
    pub mtu: bool,
    // The kernel gives up on a neighbour after three seconds, and only then names that cause.
    /// How long a connection may take
    #[arg(short, long, value_name = "TIME", value_parser = values::duration, default_value = "4s")]
    pub timeout: Duration,
    /// How to show the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    pub output: Listing,
    #[command(flatten)]
    nodes: Nodes,
    #[command(flatten)]
    pub sources: Sources,
    #[command(flatten)]
    pub evidence: Evidence,
}

impl Check {
    pub async fn run(self) -> ExitCode {
        job_control::never_stop_for_the_terminal();
        let output = self.output;
        match self.check().await {
            Ok((state, written)) => conclude(state, &written),
            Err(error) => impossible(&format!("{error:#}"), output),
        }
    }

    async fn check(self) -> Result<(State, Vec<u8>)> {
        let Some(reach) = self.nodes.reach(Vec::new(), &self.sources)? else { return here::check(self).await };
        ensure!(!self.local_only, "--local-only is for a node");
        let request = with_evidence(
            Request {
                protocols: vec![self.protocol],
                ports: self.port,
                services: self.service,
                tests_mtu: self.mtu,
                ..Request::new()
            },
            &self.evidence,
        );
        let on_nodes =
            async |agents: &mut Agents| client::check::run(agents.roster(&[]).await?, request, self.timeout).await;
        let (grid, mut out) = (reach.with_agents(on_nodes).await?, Vec::new());
        match self.output {
            Listing::Json => client::check::json::write(&grid, &mut out)?,
            Listing::Text => out.extend(client::check::text::text(&grid, Look::for_rows()).bytes()),
        }
        Ok((grid.state, out))
    }
}

/// A monitoring system reads only stdout, and would take clap's own status for "critical".
pub fn refuse_usage(error: &clap::Error) -> ExitCode {
    let _ = error.print();
    let words = error.render().to_string();
    let reason = words.lines().next().unwrap_or_default().trim_start_matches("error: ");
    let is_json = env::args_os().any(|word| ["json", "-ojson", "--output=json"].iter().any(|it| word == *it));
    impossible(&format!("bad usage: {reason}"), if is_json { Listing::Json } else { Listing::Text })
}

fn impossible(summary: &str, output: Listing) -> ExitCode {
    let mut out = Vec::new();
    match output {
        Listing::Json => {
            let status = Frozen::from_model(&State::Unknown);
            // Writing to memory cannot fail.
            let _ = write_record(&Summary { status, summary, node: &host::name(), limits: &[] }, &mut out);
        }
        Listing::Text => out.extend(client::check::plugin::impossible(summary).bytes()),
    }
    conclude(State::Unknown, &out)
}

/// Writes the result, and gives the exit status.
pub fn conclude(state: State, result: &[u8]) -> ExitCode {
    let mut out = io::stdout().lock();
    let written = ignore_closed_pipe(out.write_all(result).and_then(|()| out.flush()));
    let state =
        written.inspect_err(|error| logging::say(&format!("error: {error:#}"))).map_or(State::Unknown, |()| state);
    state.exit_status().into()
}
