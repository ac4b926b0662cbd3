//! Attempts that went the same way. Every count on the screen is a sum of these groups.

use std::{fmt, sync::Arc, time::Duration};

use jiff::Timestamp;
use model::{
    culprit::{Culprit, Peer},
    facts::ObjectName,
    histogram::Histogram,
    net::Address,
    report::{CauseCode, Report},
};

use super::history::History;

#[derive(Clone)]
pub struct Group {
    pub key: Key,
    /// Zero if revisions have moved all its attempts elsewhere.
    pub attempts: u64,
    pub history: History,
    pub times: Histogram,
    pub first_time: Timestamp,
    pub latest: Arc<Report>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub target: Target,
    /// What the SYN was translated to.
    pub endpoint: Option<Address>,
    pub fate: Fate,
    pub fault: Option<Fault>,
    /// Such an attempt is the best to tell a fault by.
    pub has_failed_on_entry: bool,
}

/// What the client wanted to reach.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Target {
    Service(ObjectName),
    /// A port that no Service is known to have.
    Port(u16),
    /// All for which there was no room.
    Others,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fate {
    Answered,
    /// It has a cause, as `--failures` has it.
    Failed,
    /// Neither, because events were lost.
    Unknown,
}

/// A cause in one place: two rules that drop are two things to fix.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Fault {
    pub code: CauseCode,
    pub culprit: Culprit,
    pub rule: Option<String>,
}

impl Group {
    pub fn new(key: Key, latest: Arc<Report>) -> Self {
        Self {
            key,
            attempts: 0,
            history: History::default(),
            times: Histogram::default(),
            first_time: latest.time,
            latest,
        }
    }

    pub fn count(&mut self, report: &Arc<Report>, bucket: i64) {
        self.attempts += 1;
        self.history.add(bucket, 1);
        report.answer_time().into_iter().for_each(|time| self.times.add(time));
        self.first_time = self.first_time.min(report.time);
        self.latest = report.clone();
    }

    pub fn take_back(&mut self, bucket: i64, took: Option<Duration>) {
        self.attempts = self.attempts.saturating_sub(1);
        took.into_iter().for_each(|time| self.times.take_back(time));
        self.history.take_back(bucket);
    }
}

impl Key {
    pub fn of(report: &Report) -> Self {
        let service = report.service.as_ref().map(|service| Target::Service(service.name.clone()));
        let fault = report.cause.as_ref().map(|cause| Fault {
            code: cause.code,
            culprit: cause.culprit.clone().unwrap_or_else(|| Culprit::node(&report.node)),
            rule: report.rule.as_ref().filter(|rule| !rule.is_translation).map(ToString::to_string),
        });
        Self {
            target: service.unwrap_or(Target::Port(report.destination.port)),
            endpoint: report.dnat,
            fate: Fate::of(report),
            fault,
            has_failed_on_entry: report.has_failed_on_entry(),
        }
    }

    /// The key without its parts that have no bound.
    pub fn among_others(self) -> Self {
        let fault = self.fault.map(|fault| match fault.culprit {
            Culprit::Node { .. } => Fault { rule: None, ..fault },
            _ => Fault { rule: None, culprit: Culprit::Pod(Peer::default()), ..fault },
        });
        Self { target: Target::Others, endpoint: None, fault, ..self }
    }
}

impl Fate {
    pub fn of(report: &Report) -> Self {
        match report.outcome {
            _ if report.cause.is_some() => Self::Failed,
            _ if report.has_worked() => Self::Answered,
            _ => Self::Unknown,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(name) => name.fmt(f),
            Self::Port(port) => write!(f, "port {port}"),
            Self::Others => f.write_str("(others)"),
        }
    }
}
