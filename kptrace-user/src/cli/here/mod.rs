//! Runs each command on this machine, as a node. `not_linux.rs` stands in for it on other systems.

mod ports;
mod watch;

use std::{
    io::{self, Write},
    net::IpAddr,
    process::ExitCode,
};

use anyhow::{Context, Result};
use client::explain::Cluster;
use engine::predict::Outside;
use linux::{netlink::Socket, node::links, trace::unhook};
use model::check::State;
use model::net::Protocol;
use output::{ignore_closed_pipe, story::Look};

pub use self::{ports::ports, watch::Tracing};
use super::{Listing, check::Check, doctor::Doctor, nodes::Agent, signals::Signals};
use crate::commands::{agent, check, doctor, explain, why};

pub const UNHOOK: &str = unhook::HELPER_COMMAND;

pub fn unhook() -> Result<ExitCode> {
    Ok(unhook::wait_and_close().map(|()| ExitCode::SUCCESS)?)
}

pub async fn doctor(Doctor { output, sources }: Doctor) -> Result<ExitCode> {
    let (findings, out) = (doctor::examine(&sources).await?, &mut io::stdout().lock());
    ignore_closed_pipe(match output {
        Listing::Text => doctor::write_text(&findings, Look::for_rows(), out),
        Listing::Json => doctor::write_json(&findings, out),
    })?;
    let has_failed = findings.iter().any(|finding| finding.state == doctor::State::Failed);
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Gives its state and its output.
pub async fn check(flags: Check) -> Result<(State, Vec<u8>)> {
    let Check {
        port: ports,
        service: services,
        local_only: is_local_only,
        mtu: tests_mtu,
        timeout,
        sources,
        evidence,
        ..
    } = flags;
    let (checkup, mut out) = (
        check::run(check::Options {
            protocol: flags.protocol,
            ports,
            services,
            timeout,
            is_local_only,
            tests_mtu,
            sources,
            evidence,
        })
        .await?,
        Vec::new(),
    );
    match flags.output {
        Listing::Json => check::json::write(&checkup, &mut out)?,
        Listing::Text => out.extend(check::plugin::text(&checkup, Look::for_rows()).bytes()),
    }
    Ok((checkup.state, out))
}

pub fn addresses() -> Result<Vec<IpAddr>> {
    Ok(links::addresses(&mut Socket::new())?.iter().map(|(_, address)| address.addr()).collect())
}

/// What `explain` predicts from.
pub fn rules(cluster: Cluster, protocol: Protocol, port: u16) -> Result<Outside> {
    linux::node::container::warn_if_inside();
    explain::live_for_port(cluster, protocol, Some(port))
        .context("without --rules FILE, explain reads the node that it runs on")
}

pub fn locate(question: &str) -> Result<ExitCode> {
    let answer = why::locate(&serde_json::from_str(question).context("the question cannot be read")?)?;
    io::stdout().write_all(&serde_json::to_vec(&answer)?)?;
    Ok(ExitCode::SUCCESS)
}

/// The command line that the client wants run, if it wants no trace.
pub fn prepare_command(agent: &Agent) -> Result<Option<Vec<String>>> {
    let Some(request) = agent.request.as_ref().filter(|_| !agent.command.is_empty()) else { return Ok(None) };
    agent::prepare_command(request)?;
    Ok(Some([&["kptrace".into()], &agent.command[..]].concat()))
}

pub async fn agent(Agent { request, until_idle, .. }: Agent) -> Result<()> {
    let mut signals = Signals::catch()?;
    if let Some(request) = request {
        return agent::run(&request, signals.received()).await;
    }
    tokio::select! {
        () = signals.received() => Ok(()),
        waited = agent::idle::wait(), if until_idle => Ok(waited?),
    }
}
