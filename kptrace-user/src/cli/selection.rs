//! The flags that select attempts, for `watch` and `replay`.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use client::names::{Name, Named};
use ipnet::IpNet;
use kptrace_ebpf::selection::MAX_NETWORKS;
use kubernetes::Sources;
use model::net::Protocol;
use remote::manifest;
use wire::protocol::Request;

use super::values;

#[derive(clap::Args)]
#[command(next_help_heading = "Selection")]
pub struct SelectionFlags {
    /// The port that the client asks for, or a range; repeatable
    #[arg(short, long, value_name = "N", value_parser = values::ports, value_delimiter = ',')]
    pub port: Vec<RangeInclusive<u16>>,
    /// Only this protocol [default: both]
    #[arg(long, value_name = "NAME", value_parser = values::protocol(), ignore_case = true)]
    pub protocol: Option<Protocol>,
    /// A Service's NodePorts, addresses and endpoints; repeatable
    #[arg(short, long, value_name = "[NS/]NAME", value_delimiter = ',')]
    pub service: Vec<Name>,
    /// The namespace of the names in other flags [default: the context's]. By itself, it selects all its Services
    #[arg(short, long, value_name = "NS", value_parser = manifest::namespace)]
    pub namespace: Option<String>,
    /// Only from this pod, or from a workload such as deploy/front; repeatable. By itself, to any port
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub from_pod: Vec<Name>,
    /// Only to this pod or workload, directly or through a Service; repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub to_pod: Vec<Name>,
    /// Only from or to the pods with these labels, such as app=web
    #[arg(short = 'l', long, value_name = "LABELS")]
    pub selector: Option<String>,
    /// Only from these clients
    #[arg(long, value_name = "CIDR", value_parser = values::network, value_delimiter = ',')]
    pub from: Vec<IpNet>,
    /// Not from these clients, such as a load balancer's health checks
    #[arg(long, value_name = "CIDR", value_parser = values::network, value_delimiter = ',')]
    pub not_from: Vec<IpNet>,
    /// Only to these addresses. By itself, on any port
    #[arg(long, value_name = "CIDR", value_parser = values::network, value_delimiter = ',')]
    pub to: Vec<IpNet>,
}

impl SelectionFlags {
    pub async fn into_request(self, sources: &Sources) -> Result<Request> {
        let Self { port: ports, protocol, service, namespace, from_pod, to_pod, selector, from, not_from, to } = self;
        ensure!(
            from.len() + not_from.len() + to.len() <= MAX_NETWORKS as usize,
            "at most {MAX_NETWORKS} networks can be selected"
        );
        let namespace = namespace.map(Into::into);
        let named = Named { namespace, services: service, from_pods: from_pod, to_pods: to_pod, labels: selector };
        let protocols = protocol.map_or(Protocol::FOLLOWED.into(), |only| vec![only]);
        Ok(Request { protocols, ports, from, not_from, to, ..named.select(sources).await? })
    }
}
