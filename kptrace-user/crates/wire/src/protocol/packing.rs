//! A report as it travels from an agent to its client.

use std::net::SocketAddr;

use jiff::Timestamp;
use model::{facts::node::Process, net::Address, report::*};
use serde::{Deserialize, Serialize};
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
    client: SocketAddr,
    destination: SocketAddr,
    dnat: Option<SocketAddr>,
    snat: Option<SocketAddr>,
    handled_by: HandledBy,
    outcome: Outcome,
    reply_microseconds: Option<u64>,
    service: Option<Service>,
    pod: Option<Pod>,
    listener: Option<Process>,
    cause: Option<Cause>,
    rule: Option<PackedRule>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ipvs: Option<Ipvs>,
    notes: Vec<Note>,
    path: Path,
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
        let mut rule = report.rule.clone().map(|mut rule| PackedRule {
            is_translation: rule.is_translation,
            neighbours: std::mem::take(&mut rule.neighbours),
            rule,
        });
        if !is_whole {
            rule.iter_mut().for_each(|packed| packed.neighbours.clear());
        }
        Self {
            id: report.id.clone(),
            is_onward,
            time: report.time,
            syns: report.syns,
            sequence: report.sequence,
            client: socket(report.client),
            destination: socket(report.destination),
            dnat: report.dnat.map(socket),
            snat: report.snat.map(socket),
            handled_by: report.handled_by,
            outcome: report.outcome,
            reply_microseconds: report.reply_microseconds,
            service: report.service.clone(),
            pod: report.pod.clone(),
            listener: report.listener.clone(),
            cause: report.cause.clone(),
            rule,
            ipvs: report.ipvs.clone(),
            notes: report.notes.clone(),
            path: Path::of(report, is_whole),
        }
    }

    /// `None` if its path is impossible.
    pub fn unpack(self, node: &SmolStr) -> Option<Report> {
        let path = self.path.into_steps(self.time, self.client.into(), self.destination.into())?;
        Some(Report {
            id: self.id,
            time: self.time,
            node: node.clone(),
            protocol: "tcp",
            syns: self.syns,
            sequence: self.sequence,
            client: self.client.into(),
            destination: self.destination.into(),
            dnat: self.dnat.map(Address::from),
            snat: self.snat.map(Address::from),
            handled_by: self.handled_by,
            outcome: self.outcome,
            reply_microseconds: self.reply_microseconds,
            service: self.service,
            pod: self.pod,
            listener: self.listener,
            cause: self.cause.map(|cause| Cause { node: None, ..cause }),
            rule: self.rule.map(|it| Rule { is_translation: it.is_translation, neighbours: it.neighbours, ..it.rule }),
            ipvs: self.ipvs,
            notes: self.notes,
            path,
            hops: Vec::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use recording::sample;

    fn travel(report: &Report, is_whole: bool) -> Report {
        let text = serde_json::to_string(&Packed::new(report, false, is_whole)).unwrap();
        serde_json::from_str::<Packed>(&text).unwrap().unpack(&report.node).unwrap()
    }

    #[test]
    fn a_whole_report_arrives_unchanged() {
        for report in sample::reports() {
            assert_eq!(format!("{:?}", travel(&report, true)), format!("{report:?}"));
        }
    }

    #[test]
    fn a_slim_report_gives_the_same_json() {
        for report in sample::reports() {
            let slim = travel(&report, false);
            assert_eq!(serde_json::to_value(&slim).unwrap(), serde_json::to_value(&report).unwrap());
            assert!(slim.path.iter().all(|step| step.headers.is_empty()));
        }
    }
}
