//! Stands in for `here` on a system that cannot be a node.

use std::{net::IpAddr, process::ExitCode, time::Duration};

use anyhow::{Result, bail};
use client::explain::Cluster;
use engine::predict::Outside;
use host::evidence::Evidence;
use kubernetes::Sources;
use model::check::State;
use model::net::Protocol;
use output::Feed;
use recording::Recorder;
use wire::protocol::Request;

use super::{check::Check, doctor::Doctor, nodes::Agent, ports::Ports};

pub const UNHOOK: &str = "unhook";

fn refuse<T>() -> Result<T> {
    bail!("this machine is no Linux node. Name a cluster's nodes with --node or --all-nodes")
}

pub enum Tracing {}

impl Tracing {
    pub async fn start(_: &Request, _: Sources, _: Evidence) -> Result<Self> {
        refuse()
    }

    pub async fn run(self, _: Option<Recorder>, _: &mut Feed, _: impl Future, _: Option<Duration>) -> Result<()> {
        match self {}
    }
}

pub fn unhook() -> Result<ExitCode> {
    refuse()
}

pub async fn doctor(_: Doctor) -> Result<ExitCode> {
    refuse()
}

pub async fn ports(_: Ports) -> Result<ExitCode> {
    refuse()
}

pub async fn check(_: Check) -> Result<(State, Vec<u8>)> {
    refuse()
}

pub fn addresses() -> Result<Vec<IpAddr>> {
    refuse()
}

pub fn rules(_: Cluster, _: Protocol, _: u16) -> Result<Outside> {
    refuse()
}

pub fn locate(_: &str) -> Result<ExitCode> {
    refuse()
}

pub fn prepare_command(_: &Agent) -> Result<Option<Vec<String>>> {
    refuse()
}

pub async fn agent(_: Agent) -> Result<()> {
    refuse()
}
