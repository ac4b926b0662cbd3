//! What `ports` says.

use std::{net::IpAddr, ops::RangeInclusive};

use model::{
    facts::node::Process,
    net::{Address, Family},
    report::Service,
};
use smol_str::SmolStr;

use super::{Protocol, Serving};

/// One thing that a port number is on this node.
#[derive(Clone, Debug)]
pub struct Role {
    pub protocol: Protocol,
    pub port: u16,
    /// The end of a rule's range of ports.
    pub last_port: Option<u16>,
    pub kind: Kind,
    pub service: Option<Service>,
    /// The process with a socket on this port, whether or not it gets the traffic.
    pub listener: Option<Process>,
    /// The node's addresses on which this holds; for a Service's own ports, its or its pods'.
    pub addresses: Vec<IpAddr>,
    pub families: Vec<Family>,
    pub service_port: Option<u16>,
    pub target_port: Option<u16>,
    pub node_port: Option<u16>,
    /// The ready ones. `None` if they could not be read.
    pub endpoints: Option<Vec<Address>>,
    /// For a NodePort, what the rules of each family do.
    pub serving: Vec<Serving>,
    /// Where a host port is translated to, or an outgoing connection goes.
    pub target: Option<Address>,
    /// Who gets the traffic, and why.
    pub summary: String,
    pub notes: Vec<Note>,
    /// The summary in a few words, for the table.
    pub brief: String,
    /// Whether the Service's `externalTrafficPolicy` is Local; `None` if it could not be read.
    pub is_policy_local: Option<bool>,
    /// The nodes of the ready endpoints, if each names one.
    pub endpoint_nodes: Option<Vec<SmolStr>>,
    /// The proxy that the Service's label names, if kube-proxy has indeed no rules for it.
    pub proxy_name: Option<SmolStr>,
    /// Whether the rules differ from the Service, which has changed too lately for that to be a fault.
    pub is_sync_pending: bool,
}

impl Role {
    pub fn new(protocol: Protocol, port: u16, kind: Kind) -> Self {
        Self {
            protocol,
            port,
            last_port: None,
            kind,
            service: None,
            listener: None,
            addresses: Vec::new(),
            families: Vec::new(),
            service_port: None,
            target_port: None,
            node_port: None,
            endpoints: None,
            serving: Vec::new(),
            target: None,
            summary: String::new(),
            notes: Vec::new(),
            brief: String::new(),
            is_policy_local: None,
            endpoint_nodes: None,
            proxy_name: None,
            is_sync_pending: false,
        }
    }

    pub fn is_in(&self, ports: &RangeInclusive<u16>) -> bool {
        self.port <= *ports.end() && *ports.start() <= self.last_port.unwrap_or(self.port)
    }

    pub fn note(&self, code: NoteCode) -> Option<&Note> {
        self.notes.iter().find(|note| note.code == code)
    }

    pub fn service_name(&self) -> String {
        self.service.as_ref().map_or("a Service".into(), Service::to_string)
    }
}

/// In the order in which one number's roles are listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::AsRefStr, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    NodePort,
    HealthCheckNodePort,
    HostPort,
    KubeProxyMetrics,
    KubeProxyHealth,
    Listener,
    Outgoing,
    ServicePort,
    TargetPort,
}

/// A finding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Note {
    pub code: NoteCode,
    pub summary: String,
    /// For a shell. kptrace never runs it.
    pub command: Option<String>,
}

impl Note {
    pub fn new(code: NoteCode, summary: String) -> Self {
        Self { code, summary, command: None }
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::AsRefStr, strum::Display, strum::EnumIter,
)]
#[strum(serialize_all = "kebab-case")]
pub enum NoteCode {
    WrongCluster,
    RulesMissing,
    StaleRule,
    PortShared,
    ListenerBypassed,
    EphemeralOverlap,
    TwoRuleSets,
}
