//! Says what happened to an attempt and why. Pure: it knows no aya, kube or terminal type, and
//! learns about the node only by asking [`Facts`].

pub mod allow;
mod case;
mod causes;
mod counted;
mod decision;
mod inference;
mod intent;
mod ipvs;
mod near_miss;
mod notes;
mod passage;
mod path;
pub mod routing;
mod silence;
mod telling;
mod unseen;

use std::time::Duration;

pub use causes::{CauseCode, forwarding_fix, forwarding_switch, restore_service_jump};
pub use decision::Decision;
pub use notes::NoteCode;
pub use silence::silence;
use smol_str::format_smolstr;
pub use telling::Shape;

use self::{case::Case, telling::Telling};
use crate::{
    attempt::{Attempt, AttemptId},
    engine::Start,
    facts::{Facts, counter::Count},
    report::{HandledBy, Outcome, Report},
    time::Moment,
};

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
    pub reported: Option<&'a Shape>,
}

pub enum Judgement {
    /// Its fate is open until then.
    NotBefore(Moment),
    Unchanged,
    Report(Box<Report>, Shape),
}

/// The judgement is provisional while `facts` is waiting.
pub fn judge(attempt: &Attempt, circumstances: &Circumstances, facts: Facts) -> Judgement {
    let telling = match Telling::choose(attempt, circumstances, facts) {
        Ok(telling) => telling,
        Err(moment) => return Judgement::NotBefore(moment),
    };
    let mut shape = telling.shape();
    if circumstances.reported == Some(&shape) {
        return Judgement::Unchanged;
    }
    let facts = facts.at(telling.decided_at);
    let mut from = |facts| {
        let case = Case::new(attempt, &telling, circumstances.start, facts);
        shape.is_unconfirmed = case.count == Some(Count::NotCovered);
        report(&case, circumstances.id)
    };
    // Recent facts can show that all is well, but only facts read after a failure may explain it.
    let hopeful =
        (telling.outcome == Outcome::Answered || telling.is_lossy || circumstances.is_last_chance).then(|| from(facts));
    let is_enough = |report: &Report| {
        let is_rule_outdated = report.rule.as_ref().is_some_and(|rule| rule.position.is_none() && !facts.is_waiting());
        report.cause.is_none() && !is_rule_outdated || facts.is_waiting() || circumstances.is_last_chance
    };
    let report = hopeful.filter(is_enough).unwrap_or_else(|| from(facts.fresh()));
    Judgement::Report(report.into(), shape)
}

fn report(case: &Case, id: AttemptId) -> Report {
    let (attempt, journey) = (case.attempt, case.journey);
    let listener = case.taker();
    let cause = if case.telling.is_lossy { None } else { causes::find(case) };
    let reply_time = journey.reply.on_node().next_back().filter(|_| journey.is_replied);
    Report {
        id: format_smolstr!("{}-{}", case.start.run, id.0),
        time: case.start.clock.timestamp(attempt.started()),
        node: case.start.node.clone(),
        protocol: "tcp",
        syns: attempt.syns,
        sequence: Some(attempt.sequence),
        client: attempt.tuple.source,
        destination: attempt.tuple.destination,
        dnat: journey.dnat,
        snat: journey.snat,
        handled_by: match journey.dnat {
            Some(_) => HandledBy::Dnat,
            None if case.is_taken_on_node() => HandledBy::Listener,
            None => HandledBy::None,
        },
        outcome: case.telling.outcome,
        reply_microseconds: reply_time.map(|reply| reply.time.since(journey.started).as_micros() as u64),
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
        path: path::steps(journey, case.start.clock),
        hops: Vec::new(),
        ipvs: case.ipvs(),
    }
}
