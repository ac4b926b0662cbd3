//! The records of `kptrace check`, on one node and with `--all-nodes`.

use model::check;
use serde::Serialize;
use smol_str::SmolStr;

use super::{Address, Cause, CauseCode, Culprit, Fix, NodeProblem, Pod, Service, ports::Note};

frozen! {
    enum State = check::State { Ok, Warning, Critical, #[serde(other)] Unknown, }

    struct Verdict = check::Verdict {
        #[serde(rename = "status")]
        state: State,
        summary: String,
        cause: Option<Cause>,
    }
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "summary")]
pub struct Summary<'a> {
    pub status: State,
    pub summary: &'a str,
    pub node: &'a str,
    pub limits: &'a [String],
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "check")]
pub struct Port<'a> {
    pub protocol: &'a str,
    pub port: u16,
    pub service: Option<Service>,
    #[serde(flatten)]
    pub verdict: Verdict,
    pub paths: Vec<Path>,
    pub endpoints: Vec<Endpoint>,
    pub notes: Vec<Note<'a>>,
}

#[derive(Serialize)]
pub struct Path {
    pub destination: Address,
    pub is_traced: bool,
    pub dnat: Option<Address>,
    pub pod: Option<Pod>,
    pub local: Verdict,
    pub outside: Option<Verdict>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "summary")]
pub struct ClusterSummary<'a> {
    pub status: State,
    pub summary: &'a str,
    pub nodes: &'a [SmolStr],
    pub absent: Vec<Absent<'a>>,
    pub limits: &'a [String],
}

#[derive(Serialize)]
pub struct Absent<'a> {
    pub node: &'a str,
    pub problem: NodeProblem,
    pub reason: &'a str,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "check")]
pub struct Cell<'a> {
    pub node: &'a str,
    pub port: u16,
    pub service: Option<Service>,
    #[serde(flatten)]
    pub verdict: Verdict,
    pub tries: Vec<Try<'a>>,
    pub endpoints: Vec<Endpoint>,
}

/// A connection straight to an endpoint.
#[derive(Serialize)]
pub struct Endpoint {
    pub destination: Address,
    pub pod: Option<Pod>,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "culprit")]
pub struct Blame<'a> {
    pub culprit: Culprit,
    #[serde(flatten)]
    pub verdict: Verdict,
    pub fix: Fix,
    pub other_causes: Vec<Cause>,
    pub ports: Vec<u16>,
    pub nodes: Vec<&'a str>,
}

#[derive(Serialize)]
pub struct Try<'a> {
    pub from: &'a str,
    pub destination: Address,
    pub is_traced: bool,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "difference")]
pub struct Difference<'a> {
    pub port: u16,
    pub cause: CauseCode,
    pub shared_steps: usize,
    pub failing: Side<'a>,
    pub working: Side<'a>,
    pub differs: Option<Vec<Differs<'a>>>,
}

#[derive(Serialize)]
pub struct Side<'a> {
    pub node: &'a str,
    pub place: Option<&'a str>,
    pub what: &'a str,
}

#[derive(Serialize)]
pub struct Differs<'a> {
    pub subject: &'a str,
    pub only_on_failing: &'a [String],
    pub only_on_working: &'a [String],
    pub is_order: bool,
}
