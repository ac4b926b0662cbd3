//! The records of `kptrace why`, beside its attempts.

use serde::Serialize;

use super::{
    Address, Cause, Culprit, Fix, Pod, Service,
    check::{Absent, State, Verdict},
};

use crate::net::Protocol;

#[derive(Serialize)]
#[serde(tag = "type", rename = "summary")]
pub struct Summary<'a> {
    pub status: State,
    pub summary: &'a str,
    pub nodes: Vec<&'a str>,
    pub absent: Vec<Absent<'a>>,
    pub limits: &'a [String],
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "culprit")]
pub struct Blame<'a> {
    pub culprit: Option<Culprit>,
    #[serde(flatten)]
    pub verdict: Verdict,
    pub fix: Fix,
    pub other_causes: Vec<Cause>,
    pub policies: &'a [String],
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "probe")]
pub struct Probe<'a> {
    pub node: &'a str,
    pub client_pod: Option<Pod>,
    pub protocol: Protocol,
    pub destination: Address,
    pub service: Option<Service>,
    pub is_endpoint: bool,
    pub pod: Option<Pod>,
    #[serde(flatten)]
    pub verdict: Verdict,
    pub handshake_microseconds: Option<u64>,
    pub attempt: Option<&'a str>,
}
