//! A report as it travels from an agent to its client.

use std::net::SocketAddr;

use crate::{
    Frozen,
    json::{Cause, ExpectsReply, HandledBy, Ipvs, Note, Outcome, Pod, Process, Rule, Service},
    net::{Hook, ResponseCode},
};
use jiff::Timestamp;
use model::{
    net::{Address, Protocol},
    report::{self, Report},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use smol_str::SmolStr;

use super::path::{Path, socket};

#[derive(Debug, Serialize, Deserialize)]
pub struct Packed {
    id: SmolStr,
    /// Whether it was followed only in case another node's attempt leads to it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_onward: bool,
    time: Timestamp,
    syns: u32,
    sequence: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    udp: Option<UdpFlow>,
    client: SocketAddr,
    destination: SocketAddr,
    dnat: Option<SocketAddr>,
    snat: Option<SocketAddr>,
    handled_by: HandledBy,
    outcome: Outcome,
    reply_microseconds: Option<u64>,
    service: Option<Service>,
    pod: Option<Pod>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    client_pod: Option<Pod>,
    listener: Option<Process>,
    cause: Option<Cause>,
    rule: Option<PackedRule>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ipvs: Option<Ipvs>,
    notes: Vec<Note>,
    path: Path,
}

frozen! {
    struct UdpFlow = report::UdpFlow {
        datagrams: u32,
        expects_reply: Option<ExpectsReply>,
        dns_response: Option<ResponseCode>,
    }
}

/// With what the JSON output leaves out.
#[derive(Debug, Serialize, Deserialize)]
struct PackedRule {
    rule: Rule,
    is_translation: bool,
    neighbours: Vec<(usize, String)>,
}

impl Packed {
    /// Without `is_whole`, what only a close look needs is left out: the headers, and the rule's neighbours.
    pub fn new(report: &Report, is_onward: bool, is_whole: bool) -> Self {
        let rule = report.rule.as_ref().map(|rule| PackedRule {
            rule: Frozen::from_model(rule),
            is_translation: rule.is_translation,
            neighbours: if is_whole { rule.neighbours.clone() } else { Vec::new() },
        });
        Self {
            id: report.id.clone(),
            is_onward,
            time: report.time,
            syns: report.syns,
            sequence: report.sequence,
            udp: Frozen::from_model(&report.udp),
            client: socket(report.client),
            destination: socket(report.destination),
            dnat: report.dnat.map(socket),
            snat: report.snat.map(socket),
            handled_by: Frozen::from_model(&report.handled_by),
            outcome: Frozen::from_model(&report.outcome),
            reply_microseconds: report.reply_microseconds,
            service: Frozen::from_model(&report.service),
            pod: Frozen::from_model(&report.pod),
            client_pod: Frozen::from_model(&report.client_pod),
            listener: Frozen::from_model(&report.listener),
            cause: Frozen::from_model(&report.cause),
            rule,
            ipvs: Frozen::from_model(&report.ipvs),
            notes: Frozen::from_model(&report.notes),
            path: Path::of(report, is_whole),
        }
    }

    /// Leaves out the parts that hold a value of a later release. The other enums have a value for "other".
    pub(super) fn without_unknown_parts(mut body: Value) -> serde_json::Result<Self> {
        fn clear<T: for<'a> Deserialize<'a>>(part: Option<&mut Value>, empty: Value) {
            if let Some(part) = part.filter(|part| T::deserialize(&**part).is_err()) {
                *part = empty;
            }
        }
        clear::<Hook>(body.pointer_mut("/cause/hook"), Value::Null);
        clear::<PackedRule>(body.get_mut("rule"), Value::Null);
        clear::<Path>(body.get_mut("path"), Value::Array(Vec::new()));
        Self::deserialize(body)
    }

    /// `None` if its path is impossible.
    pub fn unpack(self, node: &SmolStr) -> Option<Report> {
        let path = self.path.into_steps(self.time, self.client.into(), self.destination.into())?;
        Some(Report {
            id: self.id,
            time: self.time,
            node: node.clone(),
            protocol: if self.udp.is_some() { Protocol::Udp } else { Protocol::Tcp },
            udp: self.udp.into_model(),
            syns: self.syns,
            sequence: self.sequence,
            client: self.client.into(),
            destination: self.destination.into(),
            dnat: self.dnat.map(Address::from),
            snat: self.snat.map(Address::from),
            handled_by: self.handled_by.into_model(),
            outcome: self.outcome.into_model(),
            reply_microseconds: self.reply_microseconds,
            service: self.service.into_model(),
            pod: self.pod.into_model(),
            client_pod: self.client_pod.into_model(),
            listener: self.listener.into_model(),
            cause: self.cause.into_model().map(|cause| report::Cause { node: None, ..cause }),
            rule: self.rule.map(|it| report::Rule {
                is_translation: it.is_translation,
                neighbours: it.neighbours,
                ..it.rule.into_model()
            }),
            ipvs: self.ipvs.into_model(),
            notes: self.notes.into_model(),
            path,
            hops: Vec::new(),
        })
    }
}
