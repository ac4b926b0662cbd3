//! What `check` finds, and what a client and its agents exchange for `check --all-nodes`.

use std::{fmt, net::IpAddr, time::Duration};

use jiff::Timestamp;
use smol_str::SmolStr;

use crate::{
    dns::ResponseCode,
    facts::ObjectName,
    net::{Address, Family, Hook},
    report::{Cause, CauseCode, Certainty, Fix, Outcome, Pod, Report, Service},
};

/// From the best to the worst: a known failure matters more than what could not be judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
pub enum State {
    Ok,
    Warning,
    Unknown,
    Critical,
}

impl State {
    /// As monitoring plugins number them.
    pub fn exit_status(self) -> u8 {
        match self {
            Self::Ok => 0,
            Self::Warning => 1,
            Self::Critical => 2,
            Self::Unknown => 3,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub state: State,
    pub summary: String,
    /// `None` if nothing fails, or if the cause of the failure is not known.
    pub cause: Option<Cause>,
}

impl Verdict {
    pub fn new(state: State, summary: impl Into<String>) -> Self {
        Self { state, summary: summary.into(), cause: None }
    }

    pub fn failure(cause: Cause) -> Self {
        Self { state: State::Critical, summary: cause.summary.clone(), cause: Some(cause) }
    }

    /// A failure whose cause follows from rules and sockets, with no trace to show it.
    pub fn inferred(code: CauseCode, summary: String) -> Self {
        let fix = Fix::new("As root, `kptrace watch` shows what happens to a client's packet.");
        Self::failure(Cause::new(code, Certainty::Inferred, summary).fix(fix))
    }
}

#[derive(Debug)]
pub struct Offers {
    pub ports: Vec<Offer>,
    /// What could not be read or done.
    pub limits: Vec<String>,
}

/// One port that a node serves.
#[derive(Debug, Default)]
pub struct Offer {
    pub port: u16,
    pub service: Option<Service>,
    /// Empty if it is not meant to answer here, and `verdict` says why.
    pub destinations: Vec<Address>,
    pub verdict: Option<Verdict>,
    /// Whether a socket of the node would answer if no rule translated the SYN.
    pub has_listener: bool,
    /// Whether it is a Service's own port, which the node itself tries, and no NodePort.
    pub is_cluster_ip: bool,
    pub families: Vec<Family>,
    /// Under the policy Local, the nodes that have a ready pod.
    pub served_on: Option<Vec<SmolStr>>,
    /// Those that this node tries.
    pub endpoints: Vec<Endpoint>,
    /// How many the Service has.
    pub ready_endpoints: usize,
    /// Where this node's rules send the port, if that is known.
    pub targets: Option<Vec<Address>>,
    /// The warning, if those rules are out of date.
    pub stale: Option<Verdict>,
}

impl Offer {
    /// Its Service's ready endpoints, of those that the node tries.
    pub fn ready_to_try(&self) -> impl Iterator<Item = (ObjectName, Address)> {
        self.endpoints.iter().filter_map(|endpoint| endpoint.as_ready(self.service.as_ref()))
    }
}

/// An address to which a node may send a Service's clients.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub address: Address,
    pub pod: Option<Pod>,
    /// Whether only the node's rules still have it.
    pub is_stale: bool,
}

impl Endpoint {
    pub fn node(&self) -> Option<&SmolStr> {
        self.pod.as_ref()?.node.as_ref()
    }

    pub fn as_ready(&self, service: Option<&Service>) -> Option<(ObjectName, Address)> {
        service.filter(|_| !self.is_stale).map(|service| (service.name.clone(), self.address))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.address)?;
        self.pod.as_ref().map_or(Ok(()), |pod| write!(f, " ({pod})"))
    }
}

/// One connection that an agent has made.
#[derive(Clone, Debug)]
pub struct Probe {
    pub source_port: u16,
    pub destination: Address,
    /// How it ended, as the rest of a sentence, unless it connected.
    pub failure: Option<String>,
    /// Whether it failed before a SYN could leave.
    pub is_undecided: bool,
    /// Whether it failed as it does when the client has no route, which a router may also cause.
    pub is_unrouted: bool,
    /// Whether it was for an endpoint that failed, and has left its Service since.
    pub has_departed: bool,
    /// Whether it was for a port that failed, and whose Service's endpoints changed during the check.
    pub has_service_changed: bool,
    /// The address of the pod in whose network it was made.
    pub from_pod: Option<IpAddr>,
    /// By its node's clock.
    pub started_at: Option<Timestamp>,
    /// How long it took to connect.
    pub handshake: Option<Duration>,
    /// The socket that accepted it, if that is in the client's own network namespace.
    pub accepted_at: Option<Address>,
    /// If it was a DNS query, and was answered.
    pub dns_response: Option<ResponseCode>,
    /// If the MTU was to be tested, and its peer answers echoes.
    pub mtu: Option<PathMtu>,
}

/// What echoes that may not be fragmented have shown of the way to a peer and back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PathMtu {
    /// The size of the largest that was answered.
    pub passed: u16,
    /// What the sender takes the path's MTU to be. If that is more, the sizes between vanish.
    pub expected: u16,
}

impl Probe {
    /// One that has connected.
    pub fn new(destination: Address) -> Self {
        let (source_port, failure, is_undecided, is_unrouted, has_departed, has_service_changed) = Default::default();
        let (from_pod, started_at, handshake, accepted_at) = Default::default();
        Self {
            source_port,
            destination,
            failure,
            is_undecided,
            is_unrouted,
            has_departed,
            has_service_changed,
            from_pod,
            started_at,
            handshake,
            accepted_at,
            dns_response: None,
            mtu: None,
        }
    }

    /// A report of an earlier SYN's fate says nothing of the one that got through.
    pub fn agrees_with(&self, report: &Report) -> bool {
        self.failure.is_some() || report.outcome == Outcome::Answered
    }
}

#[derive(Clone, Debug)]
pub struct Question {
    pub family: Family,
    /// The hook whose rules are wanted.
    pub hook: Option<Hook>,
    /// The device by which the packet came.
    pub device: Option<SmolStr>,
    /// The address whose routes are wanted.
    pub route_to: Option<IpAddr>,
}

#[derive(Clone, Debug)]
pub struct Aspect {
    pub kind: Kind,
    /// "iptables-nft filter/FORWARD".
    pub subject: String,
    /// `None` if they could not be read or are too many, which is no evidence of a difference.
    pub lines: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A node that lacks it is as one that has it empty.
    BaseChain,
    Chain,
    Setting,
    Routes,
}
