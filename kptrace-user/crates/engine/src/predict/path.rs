//! One branch of a prediction, as an attempt's record.

use model::{
    net::{Hook, Tuple},
    report::{CauseCode, Outcome, Report, Scope, Step, StepPlace},
    text,
};
use rules::evaluate::{self, AddressType, Assumption, Branch, Effect, Progress};

use super::{
    answers::with_facts,
    assumptions::{Assumptions, translation},
    events,
    ipvs::is_balanced,
};
use crate::{
    attempt::{Attempt, Transmission, TransmissionEvents},
    diagnose::{self, MatchedRules},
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

impl<'a> Assumptions<'a> {
    /// `None` for a branch that could not be followed to its end.
    pub fn predicted(&self, branch: &Branch<'a>) -> Option<PredictedPath> {
        if matches!(branch.outcome, evaluate::Outcome::Unknown(_)) || self.is_left_to_ipvs(branch) {
            return None;
        }
        let (start, rules) = (&self.outside.start, self.matched_rules(branch));
        let tuple =
            Tuple { source: self.address(self.packet.source), destination: self.address(self.packet.destination) };
        let sent = TransmissionEvents {
            started: start.clock.moment,
            events: events::of(self, branch),
            hits: Vec::new(),
            failed_connect: None,
        };
        let attempt = Attempt::new(self.outside.protocol, 0, tuple, sent);
        let mut report = with_facts(self.outside, |facts| {
            let mut transmission =
                Transmission::new(&attempt, attempt.latest(), |_| Some(Scope::Node), |drop| drop.reason.as_deref());
            // The events cannot show a change from one unknown address to another.
            transmission.dnat = self.is_translated(branch).then(|| self.address(branch.packet.destination));
            transmission.snat =
                (branch.packet.source != self.packet.source).then(|| self.address(branch.packet.source));
            diagnose::judge_prediction(&attempt, transmission, &rules, start, facts)
        });
        report.outcome = outcome(branch, &report);
        Some(PredictedPath {
            probability: branch.probability,
            assumptions: branch.assumptions.iter().map(|assumption| self.words(assumption)).collect(),
            happenings: report.path.iter().map(|step| self.happenings(branch, step)).collect(),
            report,
        })
    }

    fn matched_rules(&self, branch: &Branch<'a>) -> MatchedRules {
        let finding = |step| branch.finding(step, &self.rules.all);
        MatchedRules {
            verdict: branch.decider().filter(|_| branch.outcome != evaluate::Outcome::Passed).map(finding),
            translation: translation(branch).map(finding),
            exemptions: branch.exemptions(&self.rules.all),
            nat_chains: branch.nat_chains(),
            is_for_node: self.packet.destination.address_type == Some(AddressType::Local),
            is_sent_astray: self.is_sent_astray(branch),
        }
    }

    fn happenings(&self, branch: &Branch, step: &Step) -> Vec<String> {
        let StepPlace::Hook(hook) = step.place else {
            let stop =
                branch.decider().filter(|_| branch.progress != Progress::InHook && step.place == StepPlace::Kernel);
            return Vec::from_iter(stop.map(|step| format!("dropped  [{}]", step.rule.quote(self.syn.family))));
        };
        // Of the reply, the rules are followed only through FORWARD.
        if !step.packet.is_request() && hook != Hook::Forward {
            return Vec::new();
        }
        let of_rule = |step: &evaluate::Step| {
            let what = match step.effect {
                Effect::Mark { to, .. } => format!("mark {}", to.exact()?),
                Effect::Dnat(to) => format!("DNAT → {to}"),
                Effect::Snat(to) => format!("SNAT → {to}"),
                Effect::NoTrack => "not tracked".into(),
                Effect::Accept
                    if step.rule.table.name == "filter" || !step.rule.base.is_nat && step.rule.rule().is_some() =>
                {
                    "accepted".into()
                }
                Effect::Drop => "dropped".into(),
                Effect::Reject { with } => format!("rejected with {}", with.unwrap_or("an ICMP error")),
                _ => return None,
            };
            Some(format!("{what}  [{}]", step.rule.quote(self.syn.family)))
        };
        let mut words: Vec<String> = branch
            .steps
            .iter()
            .filter(|step| step.hook == hook && !step.rule.table.is_link_layer())
            .filter_map(of_rule)
            .collect();
        let target = branch.packet.destination;
        if let Some(service) = self.virtual_service(branch).filter(|_| hook == Hook::Input && is_balanced(branch)) {
            words.push(format!("IPVS → {target}  [virtual service {}, {}]", service.address, service.scheduler));
        }
        words
    }

    fn words(&self, assumption: &Assumption) -> String {
        match assumption {
            Assumption::Rule { rule, questions, matches } => {
                let verb = if *matches { "matches" } else { "does not match" };
                format!("the packet {verb} {} in {}", text::list(questions), rule.quote(self.syn.family))
            }
            Assumption::Element { rule, key, .. } => {
                format!(
                    "the packet has {} in the map of {}",
                    key.unwrap_or("no key that is"),
                    rule.quote(self.syn.family)
                )
            }
            Assumption::NoEffect(rule) => format!("{} leaves the packet as it is", rule.quote(self.syn.family)),
            Assumption::RunsFirst { chain, .. } => format!("{chain} runs before the other chains of its priority"),
            Assumption::Bridged(is_so) => format!("the packet passes {} bridge", if *is_so { "a" } else { "no" }),
            Assumption::OnDevice(chain, is_so) => {
                let devices = if chain.devices.is_empty() {
                    format!("the device of {}", chain.name)
                } else {
                    text::list(&chain.devices)
                };
                format!("the packet {} {devices}", if *is_so { "passes" } else { "does not pass" })
            }
            Assumption::Local(true) => "the endpoint is an address of this node".into(),
            Assumption::Local(false) => "the endpoint is not an address of this node".into(),
            Assumption::NatRuns(true) => "conntrack has no entry for it yet".into(),
            Assumption::NatRuns(false) => "conntrack has an entry for it already".into(),
        }
    }
}

/// The path has no reply in it, so what the client would get follows from the verdict or the cause.
fn outcome(branch: &Branch, report: &Report) -> Outcome {
    use CauseCode::*;
    match (branch.outcome, report.cause.as_ref().map(|cause| cause.code)) {
        (evaluate::Outcome::Rejected, _) => Outcome::Refused,
        (evaluate::Outcome::Dropped, _) => Outcome::Dropped,
        (_, Some(NoListener | TargetPortClosed | LoopbackBind)) => Outcome::Refused,
        (_, Some(NoEndpoints)) if branch.hook == Hook::Input => Outcome::Refused,
        (_, Some(NoLocalEndpoints | SourceRange)) => Outcome::Dropped,
        _ => report.outcome,
    }
}
