//! Why an attempt failed, and how to fix it.

use smol_str::SmolStr;

use super::CauseCode;
use crate::{culprit::Culprit, net::Hook};

#[derive(Clone, Debug)]
pub struct Cause {
    pub code: CauseCode,
    pub certainty: Certainty,
    pub phase: Phase,
    pub direction: Direction,
    /// In a cluster's trace, the node that found the cause.
    pub node: Option<SmolStr>,
    /// In a cluster's trace, what this attempt alone shows to be at fault.
    pub culprit: Option<Culprit>,
    /// The hook inside which the packet was dropped.
    pub hook: Option<Hook>,
    pub summary: String,
    pub evidence: Vec<String>,
    pub fix: Fix,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Certainty {
    /// The whole summary was seen, its reason included.
    Observed,
    Inferred,
}

impl Certainty {
    pub fn observed_if(is_observed: bool) -> Self {
        if is_observed { Self::Observed } else { Self::Inferred }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Request,
    Reply,
}

impl Direction {
    pub fn opposite(self) -> Self {
        if self == Self::Request { Self::Reply } else { Self::Request }
    }
}

/// When in a connection's life it failed. A UDP flow has only the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Phase {
    #[default]
    Handshake,
    Established,
}

#[derive(Clone, Debug, Default)]
pub struct Fix {
    pub summary: String,
    /// For a shell. kptrace never runs it.
    pub command: Option<String>,
    pub undo: Option<String>,
    /// Whether the command's effect survives a reboot or a kube-proxy sync.
    pub persistence: Option<String>,
}

impl Cause {
    pub fn new(code: CauseCode, certainty: Certainty, summary: String) -> Self {
        let direction = Direction::Request;
        let (phase, node, culprit, hook, evidence, fix) = Default::default();
        Self { code, certainty, phase, direction, node, culprit, hook, summary, evidence, fix }
    }

    /// Places it at a drop.
    pub fn at(self, place: impl Into<(Direction, Option<Hook>)>) -> Self {
        let (direction, hook) = place.into();
        Self { direction, hook, ..self }
    }

    pub fn on_reply(self) -> Self {
        Self { direction: Direction::Reply, ..self }
    }

    pub fn because(self, evidence: impl Into<String>) -> Self {
        self.also([evidence.into()])
    }

    pub fn also(mut self, evidence: impl IntoIterator<Item = String>) -> Self {
        self.evidence.extend(evidence);
        self
    }

    pub fn fix(self, fix: Fix) -> Self {
        Self { fix, ..self }
    }
}

impl Fix {
    pub fn new(summary: impl Into<String>) -> Self {
        Self { summary: summary.into(), ..Self::default() }
    }

    pub fn command(self, command: String, undo: impl Into<Option<String>>) -> Self {
        Self { command: Some(command), undo: undo.into(), ..self }
    }

    pub fn lasting(self, persistence: &str) -> Self {
        Self { persistence: Some(persistence.into()), ..self }
    }

    /// Sets a sysctl, given by its path under `/proc/sys`: device names may have dots.
    pub fn sysctl(self, path: &str, value: i64, old: i64) -> Self {
        let name = if path.contains('.') { path.into() } else { path.replace('/', ".") };
        let set = |value| format!("sysctl -w {}={value}", crate::text::word(&name));
        self.command(set(value), set(old)).lasting("Lasts until a reboot; put it in /etc/sysctl.d to keep it.")
    }
}
