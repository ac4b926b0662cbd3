//! A report as it travels: each step as what differs from the one before, which is a quarter of the size.

use std::net::SocketAddr;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{
    facts::node::Process,
    net::{Address, Hook, Mark},
    observation::TunnelKind,
    recording::{Base64, present},
    report::*,
};

/// More than any path has, and little enough that a message cannot take much memory.
const MAX_STEPS: usize = 512;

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
    path: Vec<Changes>,
}

/// With what the JSON output leaves out.
#[derive(Debug, Serialize, Deserialize)]
struct PackedRule {
    rule: Rule,
    is_translation: bool,
    neighbours: Vec<(usize, String)>,
}

/// `StepPlace`, in a form that is read without backtracking.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Place {
    Received,
    Sent,
    Kernel,
    Hook(Hook),
}

/// Declares each field of a step once: its name on the wire and in [`Step`], and the ways there and back.
macro_rules! changes {
    ($($name:ident: $type:ty = $field:ident, $pack:expr, $unpack:expr;)*) => {
        #[derive(Debug, Serialize, Deserialize)]
        struct Changes {
            /// Since the step before, or since the attempt's time.
            ns: i64,
            $(
                #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "present")]
                $name: Option<$type>,
            )*
        }

        impl Changes {
            fn between(last: &Step, next: &Step) -> Self {
                Self {
                    ns: last.time.duration_until(next.time).as_nanos() as i64,
                    $($name: (last.$field != next.$field).then(|| next.$field.clone()).map($pack),)*
                }
            }

            fn apply(self, step: &mut Step) -> Option<()> {
                step.time = step.time.checked_add(SignedDuration::from_nanos(self.ns)).ok()?;
                $(if let Some(changed) = self.$name.map($unpack) {
                    step.$field = changed;
                })*
                Some(())
            }
        }
    };
}

changes! {
    scope: Scope = scope, same, same;
    at: Place = place, pack_place, unpack_place;
    packet: StepPacket = packet, same, same;
    verdict: StepVerdict = verdict, same, same;
    input: Option<SmolStr> = in_device, same, same;
    output: Option<SmolStr> = out_device, same, same;
    from: SocketAddr = source, socket, Address::from;
    to: SocketAddr = destination, socket, Address::from;
    mark: Mark = mark, same, same;
    tunnel: Option<(TunnelKind, SocketAddr, SocketAddr)> = tunnel,
        |tunnel| tunnel.map(|it| (it.kind, socket(it.source), socket(it.destination))),
        |tunnel| tunnel.map(|(kind, from, to)| StepTunnel { kind, source: from.into(), destination: to.into() });
    icmp: Option<String> = icmp, same, same;
    drop_reason: Option<SmolStr> = drop_reason, same, same;
    headers: Base64 = headers, Base64::from, Base64::into;
}

impl Packed {
    /// Without `is_whole`, what only a close look needs is left out: the headers, and the rule's neighbours.
    pub fn new(report: &Report, is_onward: bool, is_whole: bool) -> Self {
        let first = before_path(report.time, report.client, report.destination);
        let pairs = [&first].into_iter().chain(&report.path).zip(&report.path);
        let mut path: Vec<_> = pairs.map(|(last, next)| Changes::between(last, next)).collect();
        let mut rule = report.rule.clone().map(|mut rule| PackedRule {
            is_translation: rule.is_translation,
            neighbours: std::mem::take(&mut rule.neighbours),
            rule,
        });
        if !is_whole {
            path.iter_mut().for_each(|changes| changes.headers = None);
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
            path,
        }
    }

    /// `None` if its path is impossible.
    pub fn unpack(self, node: &SmolStr) -> Option<Report> {
        if self.path.len() > MAX_STEPS {
            return None;
        }
        let mut step = before_path(self.time, self.client.into(), self.destination.into());
        let mut path = Vec::with_capacity(self.path.len());
        for changes in self.path {
            changes.apply(&mut step)?;
            path.push(step.clone());
        }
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

/// What the first step is compared with.
fn before_path(time: Timestamp, source: Address, destination: Address) -> Step {
    Step {
        time,
        node: None,
        scope: Scope::Node,
        place: StepPlace::Received,
        packet: StepPacket::Syn,
        verdict: StepVerdict::Passed,
        in_device: None,
        out_device: None,
        source,
        destination,
        mark: Mark(0),
        tunnel: None,
        icmp: None,
        drop_reason: None,
        headers: Default::default(),
    }
}

fn same<T>(value: T) -> T {
    value
}

fn socket(address: Address) -> SocketAddr {
    SocketAddr::new(address.ip, address.port)
}

fn pack_place(place: StepPlace) -> Place {
    match place {
        StepPlace::Received => Place::Received,
        StepPlace::Sent => Place::Sent,
        StepPlace::Kernel => Place::Kernel,
        StepPlace::Hook(hook) => Place::Hook(hook),
    }
}

fn unpack_place(place: Place) -> StepPlace {
    match place {
        Place::Received => StepPlace::Received,
        Place::Sent => StepPlace::Sent,
        Place::Kernel => StepPlace::Kernel,
        Place::Hook(hook) => StepPlace::Hook(hook),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::sample;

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
