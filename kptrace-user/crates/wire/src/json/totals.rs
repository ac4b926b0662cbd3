//! The one record of `--summary --output json`.

use jiff::Timestamp;
use serde::Serialize;

use super::{Address, CauseCode, Culprit, Loss, Pod, Report, Setup};
use crate::net::ObjectName;

#[derive(Serialize)]
#[serde(tag = "type", rename = "totals")]
pub struct Totals<'a> {
    pub from: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub nodes: Vec<Node<'a>>,
    #[serde(flatten)]
    pub counts: Counts,
    pub slow: u64,
    pub lost: Loss,
    pub warnings: &'a [String],
    pub services: Vec<Service>,
    pub causes: Vec<Cause>,
}

#[derive(Serialize)]
pub struct Node<'a> {
    pub node: &'a str,
    #[serde(flatten)]
    pub setup: Setup,
}

#[derive(Serialize)]
pub struct Counts {
    pub attempts: u64,
    pub failures: u64,
    pub unknown: u64,
    pub answer_microseconds: Option<Percentiles>,
}

#[derive(Serialize)]
pub struct Percentiles {
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub max: u64,
}

#[derive(Serialize)]
pub struct Service {
    pub service: Option<ObjectName>,
    /// Only where no Service is known to have it.
    pub port: Option<u16>,
    #[serde(flatten)]
    pub counts: Counts,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Serialize)]
pub struct Endpoint {
    pub address: Option<Address>,
    pub pod: Option<Pod>,
    #[serde(flatten)]
    pub counts: Counts,
    pub causes: Vec<String>,
}

#[derive(Serialize)]
pub struct Cause {
    pub code: CauseCode,
    pub culprit: Culprit,
    pub attempts: u64,
    pub first: Timestamp,
    pub last: Timestamp,
    pub example: Option<Report>,
}
