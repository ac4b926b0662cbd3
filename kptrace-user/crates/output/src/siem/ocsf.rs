//! The Open Cybersecurity Schema Framework: Network Activity for attempts, Base Event for statuses.

use std::io::{self, Write};

use model::{
    net::{Address, Family},
    report::{Outcome, Record, Report, Status, StatusEvent},
};
use serde::Serialize;
use wire::{
    Frozen,
    json::{self, CommunityIds},
    line::write_json,
};

use super::{Fate, VERSION, extras, ingress, is_denied, message, rule_name, trouble};
use crate::{Stream, community_id, counted::Counted};

const OCSF_VERSION: &str = "1.8.0";
const NETWORK_ACTIVITY: u32 = 4001;
const OTHER: u32 = 99;
const INFORMATIONAL: (u8, &str) = (1, "Informational");
const LOW: (u8, &str) = (2, "Low");

#[derive(Default)]
pub struct Ocsf(Counted);

impl Stream for Ocsf {
    fn write(&mut self, record: &Record, out: &mut dyn Write) -> io::Result<()> {
        match (self.0.take(record), record) {
            (Some(report), _) => write_json(&attempt(&report, &community_id::of(&report)), out),
            (None, Record::Status(news)) => status(news).map_or(Ok(()), |event| write_json(&event, out)),
            (None, _) => Ok(()),
        }
    }
}

fn attempt<'a>(report: &'a Report, ids: &'a CommunityIds) -> impl Serialize {
    let fate = Fate::of(report);
    let (activity, status, severity) = match fate {
        Fate::Success => ((1, "Open"), (1, "Success"), INFORMATIONAL),
        Fate::Failure if report.outcome == Outcome::Refused => ((5, "Refuse"), (2, "Failure"), LOW),
        Fate::Failure => ((4, "Fail"), (2, "Failure"), LOW),
        Fate::Unknown => ((0, "Unknown"), (0, "Unknown"), INFORMATIONAL),
    };
    let (action, disposition) = match fate {
        Fate::Success => ((1, "Allowed"), Some((1, "Allowed"))),
        Fate::Failure if is_denied(report) => ((2, "Denied"), Some((2, "Blocked"))),
        _ => ((3, "Observed"), None),
    };
    // The schema names `proxy_endpoint` as the place for an endpoint's NAT.
    let translated = |address: Address, name| object! { ip: address.ip, port: address.port; name: name };
    object! {
        time: report.time.as_millisecond(),
        category_uid: 4,
        category_name: "Network Activity",
        class_uid: NETWORK_ACTIVITY,
        class_name: "Network Activity",
        activity_id: activity.0,
        activity_name: activity.1,
        type_uid: NETWORK_ACTIVITY * 100 + activity.0,
        type_name: format!("Network Activity: {}", activity.1),
        severity_id: severity.0,
        severity: severity.1,
        status_id: status.0,
        status: status.1,
        action_id: action.0,
        action: action.1,
        message: message(report),
        metadata: metadata(&["host", "security_control"], Some(&report.id)),
        device: device(&report.node),
        src_endpoint: object! {
            ip: report.client.ip,
            port: report.client.port;
            proxy_endpoint: report.snat.map(|address| translated(address, None))
        },
        dst_endpoint: object! {
            ip: report.destination.ip,
            port: report.destination.port;
            interface_name: ingress(report),
            svc_name: report.service.as_ref().map(|service| service.name.to_string()),
            proxy_endpoint: report.dnat.map(|to| translated(to, report.pod.as_ref().map(|pod| pod.name.to_string())))
        },
        connection_info: object! {
            // OCSF's directions are relative to a network's perimeter, which a node does not know.
            direction_id: 0,
            protocol_name: report.protocol.as_ref(),
            protocol_num: report.protocol as u8,
            protocol_ver_id: if report.client.family() == Family::Ipv4 { 4 } else { 6 },
            community_uid: &ids.community_id,
        },
        unmapped: extras(report, ids.nat_community_id.as_deref());
        disposition_id: disposition.map(|(id, _)| id),
        disposition: disposition.map(|(_, name)| name),
        status_code: report.cause.as_ref().map(|cause| cause.code.as_ref()),
        status_detail: report.cause.as_ref().map(|cause| &cause.summary),
        firewall_rule: report.rule.as_ref().map(|rule| object! {
            name: rule_name(rule),
            kind as "type": json::Backend::from_model(&rule.backend);
            uid: rule.handle.map(|handle| handle.to_string()),
            desc: rule.text.as_ref().or(rule.comment.as_ref())
        })
    }
}

fn status(status: &Status) -> Option<impl Serialize> {
    let (name, words) = trouble(&status.event)?;
    let severity = if matches!(status.event, StatusEvent::ApiBack) { INFORMATIONAL } else { LOW };
    Some(object! {
        time: status.time.as_millisecond(),
        category_uid: 0,
        class_uid: 0,
        class_name: "Base Event",
        activity_id: OTHER,
        activity_name: name,
        type_uid: OTHER,
        severity_id: severity.0,
        severity: severity.1,
        message: words,
        metadata: metadata(&["host"], None),
        device: device(&status.node),
        unmapped: object! { status: json::StatusEvent::from_model(&status.event) },
    })
}

fn metadata<'a>(profiles: &'a [&'a str], uid: Option<&'a str>) -> impl Serialize {
    object! {
        version: OCSF_VERSION,
        product: object! { name: "kptrace", vendor_name: "kptrace", version: VERSION },
        profiles: profiles;
        uid: uid
    }
}

fn device(node: &str) -> impl Serialize {
    object! { hostname: node, type_id: 1, kind as "type": "Server" }
}
