//! The outputs for a SIEM, and what they share. A SIEM counts events and cannot take one back, so
//! each attempt gives one, when it is [counted](crate::counted).

// The macro below names each type parameter after its field.
#![allow(non_camel_case_types)]

/// A JSON object that is written without being built first. Fields after the `;` are `Option`s, left
/// out when `None`, since neither schema allows a null.
macro_rules! object {
    ($($field:ident $(as $name:literal)?: $value:expr),* $(; $($optional:ident: $option:expr),+)? $(,)?) => {{
        #[derive(serde::Serialize)]
        struct Object<$($field,)* $($($optional,)+)?> {
            $($(#[serde(rename = $name)])? $field: $field,)*
            $($(#[serde(skip_serializing_if = "Option::is_none")] $optional: Option<$optional>,)+)?
        }
        Object { $($field: $value,)* $($($optional: $option,)+)? }
    }};
}

mod ecs;
mod ocsf;
#[cfg(test)]
mod tests;

pub use ecs::Ecs;
pub use ocsf::Ocsf;

use model::report::{Outcome, Report, Rule, Scope, StatusEvent, Step, StepPlace};
use serde::Serialize;
use wire::{Frozen, json};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// How an attempt went, in the terms that both schemas use.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Success,
    Failure,
    Unknown,
}

impl Fate {
    fn of(report: &Report) -> Self {
        match report.outcome {
            _ if report.has_worked() => Self::Success,
            Outcome::Unknown => Self::Unknown,
            _ => Self::Failure,
        }
    }
}

/// What neither schema has a place for, under the names that it has in the JSON output.
fn extras<'a>(report: &'a Report, nat_community_id: Option<&'a str>) -> impl Serialize {
    object! {
        outcome: json::Outcome::from_model(&report.outcome),
        handled_by: json::HandledBy::from_model(&report.handled_by),
        syns: report.syns;
        udp: report.udp.as_ref().map(json::UdpFlow::from),
        nat_community_id: nat_community_id,
        reply_microseconds: report.reply_microseconds,
        service: report.service.as_ref().map(json::Service::from_model),
        pod: report.pod.as_ref().map(json::Pod::from_model),
        listener: report.listener.as_ref().map(json::Process::from_model),
        cause: report.cause.as_ref().map(json::Cause::from_model),
        rule: report.rule.as_ref().map(json::Rule::from_model),
        hops: Some(&report.hops).filter(|hops| !hops.is_empty()).map(Vec::<json::Hop>::from_model),
        notes: Some(&report.notes).filter(|notes| !notes.is_empty()).map(Vec::<json::Note>::from_model),
        // The path is most of a record's size, and says little about an attempt that worked.
        path: report.cause.as_ref().map(|_| Vec::<json::Step>::from_model(&report.path))
    }
}

fn message(report: &Report) -> String {
    let mut message = format!("{} {} -> {}", report.headline(), report.client, report.destination);
    message.extend(report.service.as_ref().map(|service| format!(" {service}")));
    message.extend(report.cause.as_ref().map(|cause| format!(": {}", cause.summary)));
    message
}

/// Whether a firewall's verdict is why it failed. A broken route or a closed port denies nobody.
fn is_denied(report: &Report) -> bool {
    use model::report::CauseCode::*;
    let code = report.cause.as_ref().map(|cause| cause.code);
    matches!(code, Some(FirewallDrop | FirewallReject | IpsecPolicy | NetworkPolicy | SourceRange))
}

/// "filter/FORWARD/3" or "filter/FORWARD/policy".
fn rule_name(rule: &Rule) -> String {
    match rule.position {
        _ if rule.policy => format!("{}/{}/policy", rule.table, rule.chain),
        Some(position) => format!("{}/{}/{position}", rule.table, rule.chain),
        None => format!("{}/{}", rule.table, rule.chain),
    }
}

/// The steps of the SYN on the node.
fn request(report: &Report) -> impl Iterator<Item = &Step> {
    report.path.iter().filter(|step| {
        step.scope == Scope::Node
            && step.packet.is_request()
            && step.node.as_ref().is_none_or(|node| *node == report.node)
    })
}

/// The device by which the SYN came in, unless a process of the node sent it.
fn ingress(report: &Report) -> Option<&str> {
    request(report).next()?.in_device.as_deref()
}

/// The last device that the SYN was handed to.
fn egress(report: &Report) -> Option<&str> {
    request(report).filter(|step| step.place == StepPlace::Sent).last()?.out_device.as_deref()
}

/// The name and words of a status that tells of a hole in the stream, or of its mending. The others
/// are left out, so that a healthy stream holds nothing but attempts.
fn trouble(event: &StatusEvent) -> Option<(&'static str, String)> {
    match event {
        StatusEvent::Lost { lost } => Some(("lost", format!("lost {lost}"))),
        StatusEvent::ApiLost { reason } => Some(("api-lost", reason.clone())),
        StatusEvent::Evidence(change) => Some(("evidence", change.reason.clone())),
        StatusEvent::ApiBack => Some(("api-back", "the API server answers".into())),
        StatusEvent::RecordingLost { reason, .. } => Some(("recording-lost", reason.clone())),
        StatusEvent::NodeLost { reason, .. } => Some(("node-lost", reason.clone())),
        StatusEvent::NodeBack => Some(("node-back", "the node answers again".into())),
        StatusEvent::Start(_) | StatusEvent::End { .. } | StatusEvent::Silence { .. } | StatusEvent::Culprit(_) => None,
    }
}
