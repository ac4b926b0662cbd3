//! The diagnosis of one healthy handshake, which also serves those of the same template that follow it at once.

use std::{sync::Arc, time::Duration};

use model::{
    handshake::{Handshake, Template},
    input::Start,
    report::{NoteCode, Report, Scope, Step, StepPacket},
    time::Moment,
};
use smol_str::format_smolstr;

use crate::{attempt::AttemptId, diagnose::Fingerprint};

/// Far shorter than any fact serves, so the diagnoses that are still made keep the facts fresh.
const LIFETIME: Duration = Duration::from_millis(100);

pub struct Precedent {
    template: Arc<Template>,
    expires: Moment,
    pub fingerprint: Fingerprint,
    /// `None` if such an attempt is not reported.
    example: Option<Example>,
}

struct Example {
    report: Report,
    /// For each step, the index of its packet event.
    events: Vec<usize>,
    /// The index of the number that is the port after SNAT.
    snat_port: Option<usize>,
}

impl Precedent {
    /// `None` unless the report is sure to hold for another port of the client's.
    pub fn new(
        handshake: &Handshake,
        report: Option<&Report>,
        fingerprint: Fingerprint,
        start: &Start,
    ) -> Option<Self> {
        let example = match report {
            Some(report) => Some(Example::new(handshake, report, start)?),
            None => None,
        };
        Some(Self {
            template: handshake.template.clone(),
            expires: handshake.started() + LIFETIME,
            fingerprint,
            example,
        })
    }

    pub fn serves(&self, handshake: &Handshake) -> bool {
        Arc::ptr_eq(&self.template, &handshake.template) && handshake.started() < self.expires
    }

    pub fn report(&self, handshake: &Handshake, id: AttemptId, start: &Start) -> Option<Report> {
        let Example { report, events, snat_port } = self.example.as_ref()?;
        let (mut report, started) = (report.clone(), handshake.started());
        report.id = format_smolstr!("{}-{}", start.run, id.0);
        (report.time, report.sequence) = (start.clock.timestamp(started), Some(handshake.sequence));
        report.client.port = handshake.tuple().source.port;
        if let Some((snat, index)) = report.snat.as_mut().zip(*snat_port) {
            snat.port = handshake.number(index as u64) as u16;
        }
        for (step, &index) in report.path.iter_mut().zip(events) {
            fill_in(step, handshake, index, start);
            if (step.scope, step.packet) == (Scope::Node, StepPacket::SynAck) {
                report.reply_microseconds = Some(handshake.times[index].since(started).as_micros() as u64);
            }
        }
        Some(report)
    }
}

impl Example {
    fn new(handshake: &Handshake, report: &Report, start: &Start) -> Option<Self> {
        use NoteCode::*;
        let mut report = report.clone();
        report.notes.retain(|note| note.code != Reset);
        // No other note is known to leave the client's port out of its words.
        let is_general =
            |code| matches!(code, ListenerBypassed | InputRuleIrrelevant | LocalClient | TwoRuleSets | MssExceedsMtu);
        if !report.has_worked() || !report.notes.iter().all(|note| is_general(note.code)) {
            return None;
        }
        let times: Vec<_> = handshake.times.iter().map(|time| start.clock.timestamp(*time)).collect();
        let event_of = |step: &mut Step| {
            step.headers = Default::default();
            let first = times.iter().position(|time| *time == step.time)?;
            (!times[first + 1..].contains(&step.time)).then_some(first)
        };
        let events = report.path.iter_mut().map(event_of).collect::<Option<_>>()?;
        let snat_port =
            report.snat.and_then(|snat| handshake.numbers.iter().position(|it| *it == u64::from(snat.port)));
        Some(Self { report, events, snat_port })
    }
}

fn fill_in(step: &mut Step, handshake: &Handshake, index: usize, start: &Start) {
    let (event, port) = (&handshake.template.events[index], |index: u16| handshake.number(index.into()) as u16);
    (step.time, step.headers) = (start.clock.timestamp(handshake.times[index]), handshake.headers_of(index));
    match step.packet {
        StepPacket::Syn => step.source.port = port(event.tuple.source.port),
        _ => step.destination.port = port(event.tuple.destination.port),
    }
    if let Some((shown, seen)) = step.tunnel.as_mut().zip(event.tunnel) {
        shown.source.port = port(seen.outer.tuple.source.port);
    }
}
