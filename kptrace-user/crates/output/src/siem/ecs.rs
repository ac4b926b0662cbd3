//! The Elastic Common Schema.

use std::{
    io::{self, Write},
    net::IpAddr,
};

use model::report::{Record, Report, Status};
use serde::Serialize;
use wire::{
    Frozen,
    json::{self, CommunityIds},
    line::write_json,
};

use super::{Fate, VERSION, egress, extras, ingress, is_denied, message, rule_name, trouble};
use crate::{Stream, community_id, counted::Counted};

const ECS_VERSION: &str = "9.4.0";

#[derive(Default)]
pub struct Ecs(Counted);

impl Stream for Ecs {
    fn write(&mut self, record: &Record, out: &mut dyn Write) -> io::Result<()> {
        match (self.0.take(record), record) {
            (Some(report), _) => write_json(&attempt(&report, &community_id::of(&report)), out),
            (None, Record::Status(news)) => status(news).map_or(Ok(()), |event| write_json(&event, out)),
            (None, _) => Ok(()),
        }
    }
}

fn attempt<'a>(report: &'a Report, ids: &'a CommunityIds) -> impl Serialize {
    let (outcome, types): (_, &[_]) = match Fate::of(report) {
        Fate::Success => ("success", &["connection", "start", "allowed"]),
        Fate::Failure if is_denied(report) => ("failure", &["connection", "denied"]),
        Fate::Failure => ("failure", &["connection"]),
        Fate::Unknown => ("unknown", &["connection"]),
    };
    let ends = [Some(report.client), Some(report.destination), report.snat, report.dnat];
    let mut ips: Vec<IpAddr> = ends.into_iter().flatten().map(|end| end.ip).collect();
    ips.sort_unstable();
    ips.dedup();
    let side = |device: &'a str| object! { interface: object! { name: device } };
    object! {
        timestamp as "@timestamp": report.time,
        ecs: object! { version: ECS_VERSION },
        message: message(report),
        event: object! {
            kind: "event",
            category: ["network"],
            types as "type": types,
            action: json::Outcome::from_model(&report.outcome),
            outcome: outcome,
            module: "kptrace",
            dataset: "kptrace.attempt",
            id: &report.id;
            duration: report.reply_microseconds.map(|microseconds| microseconds.saturating_mul(1000)),
            code: report.cause.as_ref().map(|cause| cause.code.as_ref()),
            reason: report.cause.as_ref().map(|cause| &cause.summary)
        },
        source: object! { ip: report.client.ip, port: report.client.port; nat: report.snat.as_ref().map(json::Address::from_model) },
        destination: object! { ip: report.destination.ip, port: report.destination.port; nat: report.dnat.as_ref().map(json::Address::from_model) },
        network: object! {
            transport: report.protocol.as_ref(),
            iana_number: (report.protocol as u8).to_string(),
            family as "type": json::Family::from_model(&report.client.family()),
            community_id: &ids.community_id,
        },
        related: object! { ip: ips },
        host: object! { name: report.node.to_lowercase() },
        observer: object! {
            product: "kptrace",
            kind as "type": "sensor",
            version: VERSION,
            hostname: &report.node;
            ingress: ingress(report).map(side),
            egress: egress(report).map(side)
        },
        kptrace: extras(report, ids.nat_community_id.as_deref());
        orchestrator: report.service.as_ref().map(|service| object! {
            kind as "type": "kubernetes",
            namespace: &service.name.namespace,
            resource: object! { kind as "type": "service", name: &service.name.name },
        }),
        process: report.listener.as_ref().map(|listener| object! { pid: listener.pid, name: &listener.process }),
        rule: report.rule.as_ref().map(|rule| object! {
            name: rule_name(rule),
            ruleset: json::Backend::from_model(&rule.backend);
            id: rule.handle.map(|handle| handle.to_string()),
            description: rule.text.as_ref().or(rule.comment.as_ref())
        })
    }
}

fn status(status: &Status) -> Option<impl Serialize> {
    let (name, words) = trouble(&status.event)?;
    Some(object! {
        timestamp as "@timestamp": status.time,
        ecs: object! { version: ECS_VERSION },
        message: words,
        event: object! { kind: "state", action: name, module: "kptrace", dataset: "kptrace.status" },
        host: object! { name: status.node.to_lowercase() },
        observer: object! { product: "kptrace", kind as "type": "sensor", version: VERSION, hostname: &status.node },
        kptrace: object! { status: json::StatusEvent::from_model(&status.event) },
    })
}
