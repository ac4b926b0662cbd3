//! One branch of a prediction, as an attempt's record.

use bytes::Bytes;
use engine::diagnose::Decision;
use jiff::Timestamp;
use model::{
    facts::{cluster::Source, rules::Treatment},
    net::{Hook, Mark},
    report::{CauseCode, HandledBy, Outcome, Report, Scope, Service, Step, StepPacket, StepPlace, StepVerdict},
    text,
};
use rules::evaluate::{self, Assumption, Branch, Device, Effect};
use smol_str::{SmolStr, format_smolstr};

use super::{
    ipvs::is_balanced,
    outsider::{Assumptions, translation},
};

#[derive(Clone, Debug)]
pub struct PredictedPath {
    /// It has no cause if the node would let the SYN pass, and then its outcome is `unknown`: the rules
    /// do not say whether anything answers. An address or port that is not known is all zeros.
    pub report: Report,
    /// The share of connections that go this way, if the assumptions hold.
    pub probability: f64,
    pub assumptions: Vec<String>,
    /// For each step of the path, what the rules do there, in words.
    pub happenings: Vec<Vec<String>>,
}

impl Assumptions<'_> {
    /// `None` for a branch that could not be followed to its end.
    pub fn predicted(&self, branch: &Branch) -> Option<PredictedPath> {
        if matches!(branch.outcome, evaluate::Outcome::Unknown(_)) || self.is_left_to_ipvs(branch) {
            return None;
        }
        let dumps = self.rules.dumps();
        let stop = branch.decider().filter(|_| branch.outcome != evaluate::Outcome::Passed);
        let stop = stop.and_then(|step| branch.finding(step, &dumps));
        let dnat = translation(branch).and_then(|step| branch.finding(step, &dumps));
        let (verdict, dnat) = (stop.as_ref().map(Decision::inferred), dnat.as_ref().map(Decision::inferred));
        let cause = self.cause(branch, verdict.as_ref(), dnat.as_ref());
        let is_translated = self.is_translated(branch);
        let outcome = match (branch.outcome, cause.as_ref().map(|cause| cause.code)) {
            (evaluate::Outcome::Rejected, _) | (_, Some(CauseCode::NoListener)) => Outcome::Refused,
            (evaluate::Outcome::Dropped, _) => Outcome::Dropped,
            (_, Some(CauseCode::NoEndpoints)) => Outcome::Refused,
            (_, Some(CauseCode::NoLocalEndpoints | CauseCode::ForwardingDisabled)) => Outcome::Dropped,
            _ => Outcome::Unknown,
        };
        let target = self.address(branch.packet.destination);
        let (path, happenings) = self.path(branch);
        let report = Report {
            id: format_smolstr!("explain-{}", self.syn.port),
            time: Timestamp::now(),
            node: self.node.map(|node| node.name.clone()).unwrap_or_default(),
            protocol: "tcp",
            syns: 0,
            sequence: None,
            hops: Vec::new(),
            ipvs: self.ipvs(branch),
            client: self.address(self.packet.source),
            destination: self.address(self.packet.destination),
            dnat: is_translated.then_some(target),
            snat: (branch.packet.source != self.packet.source).then(|| self.address(branch.packet.source)),
            handled_by: match is_translated {
                true => HandledBy::Dnat,
                false if self.has_listener(branch) == Some(true) => HandledBy::Listener,
                false => HandledBy::None,
            },
            outcome,
            reply_microseconds: None,
            service: self.entry.map(|(_, entry)| Service {
                name: entry.service.clone(),
                port_name: entry.port_name.clone(),
                source: Source::Rules,
            }),
            pod: None,
            listener: None,
            cause,
            rule: verdict.as_ref().or(dnat.as_ref()).map(|rule| rule.as_read(verdict.is_none())),
            notes: Vec::new(),
            path,
        };
        let assumptions = branch.assumptions.iter().map(|assumption| self.words(assumption)).collect();
        Some(PredictedPath { report, probability: branch.probability, assumptions, happenings })
    }

    pub fn is_translated(&self, branch: &Branch) -> bool {
        let (before, after) = (self.packet.destination, branch.packet.destination);
        translation(branch).is_some() || (before.ip, before.port) != (after.ip, after.port)
    }

    /// `None` unless the SYN reaches the TCP of a live node.
    pub fn has_listener(&self, branch: &Branch) -> Option<bool> {
        let node = self.node.filter(|_| (branch.outcome, branch.hook) == (evaluate::Outcome::Passed, Hook::Input))?;
        let target = branch.packet.destination.address()?;
        Some(node.listeners.iter().any(|listener| listener.takes(target)))
    }

    fn path(&self, branch: &Branch) -> (Vec<Step>, Vec<Vec<String>>) {
        let name = |device: &Device| if let Device::Named(name) = device { Some(name.clone()) } else { None };
        let (input, output): (Option<SmolStr>, _) = (name(&self.packet.input), name(&branch.packet.output));
        let (mut source, mut mark) = (self.packet.source, Mark(0));
        let step = |hook: &Hook| {
            let mut words = Vec::new();
            for step in branch.steps.iter().filter(|step| step.hook == *hook) {
                let what = match step.effect {
                    Effect::Mark { to, .. } => to.exact().map(|to| mark = to).map(|()| format!("mark {mark}")),
                    Effect::Dnat(to) => Some(format!("DNAT → {to}")),
                    Effect::Snat(to) => {
                        source = to;
                        Some(format!("SNAT → {to}"))
                    }
                    Effect::NoTrack => Some("not tracked".into()),
                    Effect::Accept if step.rule.table == "filter" => Some("accepted".into()),
                    Effect::Drop => Some("dropped".into()),
                    Effect::Reject { with } => Some(format!("rejected with {}", with.unwrap_or("an ICMP error"))),
                    _ => None,
                };
                words.extend(what.map(|what| format!("{what}  [{}]", step.rule.quote(self.syn.family))));
            }
            let is_native = self.native_entry().is_some_and(|entry| entry.treatment == Treatment::Translate);
            if *hook == Hook::Prerouting && is_native && translation(branch).is_none() && self.is_translated(branch) {
                words.push(format!("DNAT → {}  [nftables kube-proxy]", branch.packet.destination));
            }
            if let Some(service) = self.virtual_service(branch).filter(|_| *hook == Hook::Input && is_balanced(branch))
            {
                words.push(format!(
                    "IPVS → {}  [virtual service {}, {}]",
                    branch.packet.destination, service.address, service.scheduler
                ));
            }
            let is_reply = is_balanced(branch) && *hook == Hook::Forward;
            let is_untouched = is_balanced(branch) && *hook == Hook::Prerouting;
            let destination = if is_untouched { self.packet.destination } else { branch.packet.destination };
            let (from, to) = if is_reply { (destination, self.packet.source) } else { (source, destination) };
            let (input, output) = match hook {
                _ if is_reply => (name(&branch.packet.input), input.clone()),
                Hook::Prerouting | Hook::Input => (input.clone(), None),
                Hook::Output | Hook::Postrouting if branch.packet.kind == evaluate::Kind::SynAck => {
                    (None, name(&branch.packet.input))
                }
                Hook::Output | Hook::Postrouting => (None, output.clone()),
                Hook::Forward => (input.clone(), output.clone()),
            };
            let is_stopped = *hook == branch.hook && branch.outcome != evaluate::Outcome::Passed;
            let step = Step {
                time: Timestamp::now(),
                node: None,
                scope: Scope::Node,
                place: StepPlace::Hook(*hook),
                packet: if is_reply { StepPacket::SynAck } else { StepPacket::Syn },
                verdict: if is_stopped { StepVerdict::Dropped } else { StepVerdict::Passed },
                in_device: input,
                out_device: output,
                source: self.address(from),
                destination: self.address(to),
                mark,
                tunnel: None,
                icmp: None,
                drop_reason: None,
                headers: Bytes::new(),
            };
            (step, words)
        };
        hooks(branch).iter().map(step).unzip()
    }

    fn words(&self, assumption: &Assumption) -> String {
        match assumption {
            Assumption::Rule { rule, questions, matches } => {
                let verb = if *matches { "matches" } else { "does not match" };
                format!("the SYN {verb} {} in {}", text::list(questions), rule.quote(self.syn.family))
            }
            Assumption::Local(true) => "the endpoint is an address of this node".into(),
            Assumption::Local(false) => "the endpoint is not an address of this node".into(),
            Assumption::NatRuns(true) => "conntrack has no entry for it yet".into(),
            Assumption::NatRuns(false) => "conntrack has an entry for it already".into(),
        }
    }
}

/// The hooks that a branch goes through.
pub fn hooks(branch: &Branch) -> &'static [Hook] {
    const BY_IPVS: [Hook; 5] = [Hook::Prerouting, Hook::Input, Hook::Output, Hook::Postrouting, Hook::Forward];
    match branch.hook {
        // The last of these is the reply's.
        last if is_balanced(branch) => &BY_IPVS[..=BY_IPVS.iter().position(|hook| *hook == last).unwrap_or(0)],
        Hook::Input => &[Hook::Prerouting, Hook::Input],
        Hook::Forward => &[Hook::Prerouting, Hook::Forward],
        Hook::Postrouting => &[Hook::Prerouting, Hook::Forward, Hook::Postrouting],
        Hook::Prerouting | Hook::Output => &[Hook::Prerouting],
    }
}
