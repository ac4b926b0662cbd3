//! Says what happened to an attempt and why. Pure: it knows no aya, kube or terminal type, and
//! learns about the node only by asking [`Facts`].

mod allow;
mod as_designed;
mod assessment;
mod case;
mod causes;
mod counted;
mod decision;
mod format_1;
mod hook_query;
mod inference;
mod intent;
mod ipvs;
mod near_miss;
mod notes;
mod path;
mod ranking;
pub mod routing;
mod second_stop;
mod silence;
mod unseen;
mod words;

use std::time::Duration;

use model::{
    facts::{Facts, counter::Count},
    input::Start,
    report::{Cause, CauseCode, Direction, HandledBy, Outcome, Report, Rule},
    time::Moment,
};
use smol_str::{SmolStr, format_smolstr};

use self::{assessment::Assessment, case::Case, ranking::Diagnosis};
use crate::{
    attempt::{Attempt, AttemptId, Transmission},
    scheduler::Losses,
};

pub use assessment::Fingerprint;
pub use case::{Evidence, MatchedRules};
pub use causes::forwarding_switch;
pub use silence::silence;

/// How long a SYN may go without an answer before it is called unanswered.
pub const PATIENCE: Duration = Duration::from_secs(1);

pub struct Circumstances<'a> {
    pub start: &'a Start,
    pub id: AttemptId,
    pub now: Moment,
    /// The attempt is about to close, so it must be reported whatever is known.
    pub is_last_chance: bool,
    pub losses: &'a Losses,
    /// What it had come to when it was last reported.
    pub reported: Option<&'a Fingerprint>,
}

pub enum Judgement {
    /// Its fate is open until then.
    NotBefore(Moment),
    Unchanged,
    Report(Box<Report>, Fingerprint),
}

/// The judgement is provisional while `facts` is waiting.
pub fn judge(attempt: &Attempt, circumstances: &Circumstances, facts: Facts) -> Judgement {
    let assessment = match Assessment::choose(attempt, circumstances, facts) {
        Ok(assessment) => assessment,
        Err(moment) => return Judgement::NotBefore(moment),
    };
    let mut fingerprint = assessment.fingerprint();
    if circumstances.reported == Some(&fingerprint) || assessment.is_ignored_repeat(attempt) {
        return Judgement::Unchanged;
    }
    let (facts, unknown) = (facts.at(assessment.decided_at), facts.unknown());
    let mut from = |facts| {
        let evidence = if circumstances.start.setup.hooks { Evidence::Hooks } else { Evidence::Tracepoints };
        let case = Case::new(attempt, &assessment, circumstances.start, facts, evidence);
        fingerprint.is_unconfirmed = case.count == Some(Count::NotCovered);
        report(&case, format_smolstr!("{}-{}", case.start.run, circumstances.id.0))
    };
    // Recent facts can show that all is well, but a failure is explained only by facts that are known to have held.
    let hopeful = (assessment.outcome == Outcome::Answered || assessment.is_lossy || circumstances.is_last_chance)
        .then(|| from(facts));
    let is_enough = |report: &Report| {
        let is_rule_outdated = report.rule.as_ref().is_some_and(|rule| rule.position.is_none() && !facts.is_waiting());
        report.cause.is_none() && !is_rule_outdated || facts.is_waiting() || circumstances.is_last_chance
    };
    let report = hopeful.filter(is_enough).unwrap_or_else(|| from(facts.confirmed().anew(unknown)));
    Judgement::Report(report.into(), fingerprint)
}

/// The report that a trace would give of a predicted transmission.
pub fn judge_prediction(
    attempt: &Attempt,
    transmission: Transmission,
    rules: &MatchedRules,
    start: &Start,
    facts: Facts,
) -> Report {
    let assessment = Assessment::predicted(transmission);
    let case = Case::new(attempt, &assessment, start, facts, Evidence::Rules(rules));
    Report {
        syns: 0,
        sequence: None,
        ..report(&case, format_smolstr!("{}-{}", start.run, attempt.tuple.destination.port))
    }
}

fn report(case: &Case, id: SmolStr) -> Report {
    let (attempt, transmission) = (case.attempt, case.transmission);
    let mut diagnosis =
        if case.assessment.is_lossy { Diagnosis::default() } else { ranking::choose(case, &causes::ALL_FINDERS) };
    let excuse = as_designed::excuse(case, &mut diagnosis);
    let listener = case.taker();
    let reply_time = transmission.reply.on_node().next_back().filter(|_| transmission.is_replied);
    Report {
        id,
        time: case.start.clock.timestamp(attempt.started()),
        node: case.start.node.clone(),
        protocol: "tcp",
        syns: attempt.syns,
        sequence: Some(attempt.sequence),
        client: attempt.tuple.source,
        destination: attempt.tuple.destination,
        dnat: transmission.dnat,
        snat: transmission.snat,
        handled_by: match transmission.dnat {
            Some(_) => HandledBy::Dnat,
            None if case.is_taken_on_node() => HandledBy::Listener,
            None => HandledBy::None,
        },
        outcome: match (case.assessment.outcome, diagnosis.cause.as_ref().map(|cause| (cause.code, cause.direction))) {
            // TCP discards these SYNs where no tracepoint shows it.
            (Outcome::Unanswered, Some((CauseCode::NoRoute, Direction::Reply) | (CauseCode::SynQueueFull, _))) => {
                Outcome::Dropped
            }
            (outcome, _) => outcome,
        },
        reply_microseconds: reply_time.map(|reply| reply.time.since(transmission.started).as_micros() as u64),
        service: case.intent.as_ref().map(|intent| intent.service.clone()),
        pod: case.pod(),
        listener: listener.and_then(|socket| case.facts.owner(socket).known()).cloned(),
        rule: rule(case, diagnosis.cause.as_ref()),
        notes: excuse.into_iter().chain(notes::find(case, &diagnosis)).collect(),
        cause: diagnosis.cause,
        path: path::steps(transmission, case.start.clock),
        hops: Vec::new(),
        ipvs: ipvs::for_report(case),
    }
}

/// The rule that decided: one that stopped the packet, here or in the pod, before one that translated it.
fn rule(case: &Case, cause: Option<&Cause>) -> Option<Rule> {
    let in_pod = || {
        let pod = cause.and_then(|_| case.in_pod())?;
        let is_redirected = cause?.code == CauseCode::RedirectedInPod;
        Some(
            pod.verdict.as_ref().or(pod.translation.as_ref().filter(|_| is_redirected))?.rule(is_redirected, pod.facts),
        )
    };
    let verdict = case.verdict.as_ref().map(|verdict| verdict.rule(false, case.facts));
    verdict.or_else(in_pod).or_else(|| Some(case.translation.as_ref()?.rule(true, case.facts)))
}
