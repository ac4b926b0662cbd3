//! Says what happened to an attempt and why. Pure: it knows no aya, kube or terminal type, and
//! learns about the node only by asking [`Facts`].

pub mod allow;
mod assessment;
mod case;
mod causes;
mod counted;
mod decision;
mod hook_query;
mod inference;
mod intent;
mod ipvs;
pub mod near_miss;
mod notes;
mod path;
pub mod routing;
mod silence;
mod unseen;

use std::time::Duration;

use model::{
    facts::{Facts, counter::Count},
    input::Start,
    report::{HandledBy, Outcome, Report},
    time::Moment,
};
use smol_str::format_smolstr;

use self::{assessment::Assessment, case::Case};
use crate::attempt::{Attempt, AttemptId};

pub use assessment::Fingerprint;
pub use causes::{forwarding_fix, forwarding_switch, restore_service_jump};
pub use decision::Decision;
pub use silence::silence;

/// How long a SYN may go without an answer before it is called unanswered.
pub const PATIENCE: Duration = Duration::from_secs(1);

pub struct Circumstances<'a> {
    pub start: &'a Start,
    pub id: AttemptId,
    pub now: Moment,
    /// The attempt is about to close, so it must be reported whatever is known.
    pub is_last_chance: bool,
    /// Whether events were lost between two moments.
    pub was_lossy: &'a dyn Fn(Moment, Moment) -> bool,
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
    if circumstances.reported == Some(&fingerprint) {
        return Judgement::Unchanged;
    }
    let facts = facts.at(assessment.decided_at);
    let mut from = |facts| {
        let case = Case::new(attempt, &assessment, circumstances.start, facts);
        fingerprint.is_unconfirmed = case.count == Some(Count::NotCovered);
        report(&case, circumstances.id)
    };
    // Recent facts can show that all is well, but only facts read after a failure may explain it.
    let hopeful = (assessment.outcome == Outcome::Answered || assessment.is_lossy || circumstances.is_last_chance)
        .then(|| from(facts));
    let is_enough = |report: &Report| {
        let is_rule_outdated = report.rule.as_ref().is_some_and(|rule| rule.position.is_none() && !facts.is_waiting());
        report.cause.is_none() && !is_rule_outdated || facts.is_waiting() || circumstances.is_last_chance
    };
    let report = hopeful.filter(is_enough).unwrap_or_else(|| from(facts.fresh()));
    Judgement::Report(report.into(), fingerprint)
}

fn report(case: &Case, id: AttemptId) -> Report {
    let (attempt, transmission) = (case.attempt, case.transmission);
    let listener = case.taker();
    let cause = if case.assessment.is_lossy { None } else { causes::find(case) };
    let reply_time = transmission.reply.on_node().next_back().filter(|_| transmission.is_replied);
    Report {
        id: format_smolstr!("{}-{}", case.start.run, id.0),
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
        outcome: case.assessment.outcome,
        reply_microseconds: reply_time.map(|reply| reply.time.since(transmission.started).as_micros() as u64),
        service: case.intent.as_ref().map(|intent| intent.service.clone()),
        pod: case.pod(),
        listener: listener.and_then(|socket| case.facts.owner(socket)).cloned(),
        rule: case
            .verdict
            .as_ref()
            .or(case.translation.as_ref())
            .map(|decision| decision.rule(case.verdict.is_none(), case.facts)),
        notes: notes::find(case, cause.as_ref()),
        cause,
        path: path::steps(transmission, case.start.clock),
        hops: Vec::new(),
        ipvs: case.ipvs(),
    }
}
