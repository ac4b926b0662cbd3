//! What a client and an agent say to each other, as lines of JSON over the API server's exec.
//!
//! A cluster's recording holds these messages, so one may gain a field with a default, and change in
//! no other way without a new [`PROTOCOL`].

mod check;
pub mod locate;
mod packing;
mod path;
mod relay;

pub use packing::Packed;
pub use relay::{Get, Piece};

use std::{net::IpAddr, ops::RangeInclusive, time::Duration};

use ipnet::IpNet;
use jiff::Timestamp;
use model::{
    check::{Aspect, Offers, Probe, Question},
    coverage::Coverage,
    facts::ObjectName,
    net::{Address, Protocol},
    pod_selection::PodQuery,
    report::Status,
    said::Said,
    time::Moment,
};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{
    frozen::As,
    json,
    line::{Keyed, append_json, is_unknown_value, parse_keyed},
    net, pod_selection,
};

pub const PROTOCOL: u32 = 1;
/// Raised when an agent learns something that an earlier one would silently pass over.
pub const EDITION: u32 = 3;
/// The first that follows UDP.
pub const UDP_EDITION: u32 = 2;
/// The first that follows established connections, and tests the MTU.
pub const CONNECTIONS_EDITION: u32 = 3;
/// Room for the largest, which lists the NodePorts of a node.
pub const MAX_MESSAGE: usize = 4 << 20;
/// A client pings far more often, so after this long it has gone without closing its connection.
pub const ABANDONED: Duration = Duration::from_secs(30);

/// What to trace on one node. It is the agent's one argument, so that the API server's audit log shows what was traced.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub protocol: u32,
    /// As Kubernetes names it, which its hostname may not.
    pub node: SmolStr,
    /// The start of its attempts' ids.
    pub run: SmolStr,
    /// An earlier client does not say, and knows only TCP. An earlier agent follows TCP whatever this says.
    #[serde(with = "As::<Vec<net::Protocol>>", default = "tcp_alone")]
    pub protocols: Vec<Protocol>,
    pub ports: Vec<RangeInclusive<u16>>,
    #[serde(with = "As::<Vec<net::ObjectName>>")]
    pub services: Vec<ObjectName>,
    /// Selects all of its Services.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<SmolStr>,
    /// Selected as they are, whatever Service they belong to.
    #[serde(with = "As::<Vec<net::Address>>", skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<Address>,
    #[serde(with = "As::<Vec<pod_selection::PodQuery>>", skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<PodQuery>,
    pub from: Vec<IpNet>,
    pub not_from: Vec<IpNet>,
    pub to: Vec<IpNet>,
    pub is_among_others: bool,
    pub trace_rules: bool,
    /// The first release's agents add the trace table unless this is set. Later ones do not read it.
    pub read_only: bool,
    pub no_hooks: bool,
    pub force_hooks: bool,
    pub force_rule_trace: bool,
    /// Whether attempts that worked keep their packets' headers and their rule's neighbours.
    pub wants_everything: bool,
    /// Whether TCP is followed after its handshake too. An earlier agent follows only handshakes.
    pub has_connections: bool,
    /// Whether each peer that a probe reaches gets padded echoes too.
    pub tests_mtu: bool,
    /// Whether to list the NodePorts first, and trace those.
    pub is_check: bool,
    /// Whether the client answers a [`Get`].
    pub relays: bool,
    /// Whether the agent has no credentials, and asks the API server only through the client.
    pub always_relays: bool,
    /// For a command's output, the width of the client's terminal.
    pub columns: Option<usize>,
}

fn tcp_alone() -> Vec<Protocol> {
    vec![Protocol::Tcp]
}

impl Request {
    /// As this release asks.
    pub fn new() -> Self {
        Self { protocol: PROTOCOL, relays: true, protocols: tcp_alone(), ..Self::default() }
    }

    /// That of the probes which the agent makes: a connection, or in UDP a DNS query.
    pub fn probe_protocol(&self) -> Protocol {
        self.protocols.first().copied().unwrap_or_default()
    }

    /// The least [`EDITION`] that understands all of it.
    pub fn edition(&self) -> u32 {
        if self.tests_mtu {
            return CONNECTIONS_EDITION;
        }
        if !self.protocols.contains(&Protocol::Tcp) {
            return UDP_EDITION;
        }
        u32::from(self.namespace.is_some() || !self.addresses.is_empty() || !self.pods.is_empty())
    }
}

/// From the client.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    /// With the client's time.
    Ping(#[serde(with = "As::<net::Moment>")] Moment),
    Stop {},
    TraceRules(bool),
    Connect {
        #[serde(with = "As::<Vec<net::Address>>")]
        targets: Vec<Address>,
        timeout: Duration,
    },
    /// From the network of the pod that has this address, or else from the node's.
    ConnectFrom {
        pod: Option<IpAddr>,
        #[serde(with = "As::<Vec<net::Address>>")]
        targets: Vec<Address>,
        timeout: Duration,
    },
    Describe {
        number: usize,
        #[serde(with = "As::<check::Question>")]
        question: Question,
    },
    /// Of the answer to a [`Get`].
    Got {
        number: u64,
        piece: Piece,
    },
}

/// From the agent.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Message {
    /// The first, which every version must be able to read.
    Hello {
        protocol: u32,
        version: String,
        #[serde(default)]
        edition: u32,
    },
    Coverage(#[serde(with = "As::<net::Coverage>")] Coverage),
    Attempt(Box<Packed>),
    Closed {
        id: SmolStr,
        syns: u32,
    },
    Status(#[serde(with = "As::<json::Status>")] Status),
    /// The answer to a ping. All that happened up to `lag` before it, when the node's clock read
    /// `clock`, has been judged, and what was then ready has been sent.
    Progress {
        #[serde(with = "As::<net::Moment>")]
        echo: Moment,
        lag: Duration,
        clock: Timestamp,
    },
    Stopped {},
    Offers(#[serde(with = "As::<check::Offers>")] Offers),
    /// The connections that are about to be made, each with its source port.
    Connecting(#[serde(with = "As::<Vec<check::Probe>>")] Vec<Probe>),
    Connected(#[serde(with = "As::<Vec<check::Probe>>")] Vec<Probe>),
    Described {
        number: usize,
        #[serde(with = "As::<Vec<check::Aspect>>")]
        aspects: Vec<Aspect>,
    },
}

impl Message {
    /// `None` for a message that only a later release knows.
    pub fn parse(line: &[u8]) -> serde_json::Result<Option<Self>> {
        Self::as_far_as_known(parse_keyed(line)?)
    }

    pub(crate) fn as_far_as_known(message: Keyed<Self>) -> serde_json::Result<Option<Self>> {
        match message {
            Keyed::Known(message) => Ok(Some(message)),
            Keyed::Unreadable { error, .. } if !is_unknown_value(&error) => Err(error),
            Keyed::Unreadable { kind, body, .. } if kind == "attempt" => {
                Packed::without_unknown_parts(body).map(|packed| Some(Self::Attempt(packed.into())))
            }
            Keyed::Unreadable { .. } | Keyed::UnknownKind => Ok(None),
        }
    }

    pub fn to_line(&self) -> Vec<u8> {
        let mut line = Vec::new();
        // No message has a shape that JSON cannot hold.
        let _ = append_json(self, &mut line);
        line
    }

    /// What it means to a merge. An agent is believed only about its own node.
    pub fn tell(self, node: &SmolStr, now: Moment) -> Option<Said> {
        Some(match self {
            Self::Coverage(coverage) => Said::Coverage(coverage),
            Self::Attempt(packed) => Said::Attempt { is_asked: !packed.is_onward, report: packed.unpack(node)?.into() },
            Self::Closed { id, syns } => Said::Closed { id, syns },
            Self::Status(status) => Said::Status(Status { node: node.clone(), ..status }),
            Self::Progress { echo, lag, clock } => Said::Progress { clock, from: echo.min(now) - lag, to: now - lag },
            Self::Stopped {} => Said::Stopped,
            Self::Hello { .. }
            | Self::Offers(_)
            | Self::Connecting(_)
            | Self::Connected(_)
            | Self::Described { .. } => return None,
        })
    }
}
