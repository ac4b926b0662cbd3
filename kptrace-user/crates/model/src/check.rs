//! What `check` finds, and what a client and its agents exchange for `check --all-nodes`.

use std::net::IpAddr;

use smol_str::SmolStr;

use crate::{
    net::{Address, Family, Hook},
    report::{Cause, CauseCode, Certainty, Fix, Outcome, Report, Service},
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
        let fix = Fix::new("As root, `kptrace watch` shows what happens to a client's SYN.");
        Self::failure(Cause::new(code, Certainty::Inferred, summary).fix(fix))
    }
}

#[derive(Debug)]
pub struct Offers {
    pub ports: Vec<Offer>,
    /// What could not be read or done.
    pub limits: Vec<String>,
}

#[derive(Debug)]
pub struct Offer {
    pub port: u16,
    pub service: Option<Service>,
    /// Empty if it is not meant to answer here, and `verdict` says why.
    pub destinations: Vec<Address>,
    pub verdict: Option<Verdict>,
    /// Whether a socket of the node would answer if no rule translated the SYN.
    pub has_listener: bool,
}

/// One connection to another node.
#[derive(Debug)]
pub struct Probe {
    pub source_port: u16,
    pub destination: Address,
    /// How it ended, as the rest of a sentence, unless it connected.
    pub failure: Option<String>,
    /// Whether it failed before a SYN could leave.
    pub is_undecided: bool,
    /// Whether it failed as it does when the client has no route, which a router may also cause.
    pub is_unrouted: bool,
}

impl Probe {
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
