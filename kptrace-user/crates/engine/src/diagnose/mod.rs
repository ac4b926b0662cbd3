//! Says what happened to an attempt and why. Pure: it knows no aya, kube or terminal type, and
//! learns about the node only by asking [`Facts`].

mod allow;
mod as_designed;
mod assessment;
mod case;
mod causes;
mod counted;
mod decision;
mod drop_reasons;
pub mod established;
mod format_1;
mod hook_query;
mod inference;
mod intent;
mod ipvs;
mod near_miss;
mod notes;
mod path;
mod pods;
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
    net::Protocol,
    report::{Cause, CauseCode, Direction, HandledBy, Note, Outcome, Report, Rule, UdpFlow},
    time::Moment,
};
use smol_str::{SmolStr, format_smolstr};

use self::{
    assessment::{Assessment, Extent},
    case::Case,
    ranking::Diagnosis,
};
use crate::{
    attempt::{Attempt, AttemptId, Departure, Transmission},
    scheduler::Losses,
};

pub use assessment::Fingerprint;
pub use case::{Evidence, MatchedRules};
pub use causes::forwarding_switch;
pub use silence::silence;

/// How long a SYN may go without an answer before it is called unanswered.
pub const PATIENCE: Duration = Duration::from_secs(1);

/// The same for a DNS query, whose server may have to ask others first.
pub const DNS_PATIENCE: Duration = Duration::from_secs(2);

pub struct Circumstances<'a> {
    pub start: &'a Start,
    pub id: AttemptId,
    pub now: Moment,
    /// The attempt is about to close, so it must be reported whatever is known.
    pub is_last_chance: bool,
    pub losses: &'a Losses,
    /// What it had come to when it was last reported.
    pub reported: Option<&'a Fingerprint>,
    /// Whether it is reported even with no cause.
    pub is_wanted: bool,
    /// Whether replies have been the rule in its UDP flow.
    pub has_had_replies: bool,
    /// Another client's datagram that left with the tuple to which this one was translated.
    pub rival: Option<Departure>,
}

pub enum Judgement {
    /// Its fate is open until then.
    NotBefore(Moment),
    Unchanged,
    /// It is not wanted as it is, as when only a failure of it would be.
    Withheld(Fingerprint),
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
    let has_worked = assessment.outcome == Outcome::Answered && !assessment.came_again;
    if is_no_request(attempt, circumstances.start, facts)
        || !circumstances.is_wanted && (has_worked || assessment.extent == Extent::Nothing)
    {
        return Judgement::Withheld(fingerprint);
    }
    let mut is_from_this_node = false;
    let (facts, unknown) = (facts.at(assessment.decided_at), facts.unknown());
    let mut from = |facts| {
        // A SYN-ACK alone is followed only from its drop on.
        let sees_hooks = circumstances.start.setup.hooks && assessment.extent != Extent::Reply;
        let evidence = if sees_hooks { Evidence::Hooks } else { Evidence::Tracepoints };
        let case = Case::new(attempt, &assessment, circumstances.start, facts, evidence);
        fingerprint.is_unconfirmed = case.count == Some(Count::NotCovered);
        is_from_this_node = !circumstances.is_wanted
            && assessment.extent == Extent::Node
            && (case.transmission.is_client_local || pods::client_device(&case).is_some());
        report(&case, format_smolstr!("{}-{}", case.start.run, circumstances.id.0))
    };
    // Recent facts can show that all is well, but a failure is explained only by facts that are known to have held.
    let is_one_way =
        attempt.protocol == Protocol::Udp && assessment.outcome == Outcome::Unanswered && !attempt.is_dns();
    let hopeful =
        (assessment.outcome == Outcome::Answered || is_one_way || assessment.is_lossy || circumstances.is_last_chance)
            .then(|| from(facts));
    let is_enough = |report: &Report| {
        let is_rule_outdated = report.rule.as_ref().is_some_and(|rule| rule.position.is_none() && !facts.is_waiting());
        report.cause.is_none() && !is_rule_outdated || facts.is_waiting() || circumstances.is_last_chance
    };
    let report = hopeful.filter(is_enough).unwrap_or_else(|| from(facts.confirmed().anew(unknown)));
    // What this node or its pods send straight to a pod has come through no NodePort.
    match !circumstances.is_wanted && (report.cause.is_none() || is_from_this_node) {
        true => Judgement::Withheld(fingerprint),
        false => Judgement::Report(report.into(), fingerprint),
    }
}

/// A datagram for a selected port may be a reply to a client that happens to have that port, or a broadcast.
fn is_no_request(attempt: &Attempt, start: &Start, facts: Facts) -> bool {
    let mut requests =
        attempt.requests().filter(|event| event.namespace == Some(start.namespace) || event.drop().is_some());
    let is_broadcast = || {
        let mut networks = facts.recent().links(()).known().into_iter().flatten().flat_map(|link| &link.addresses);
        networks.any(|it| it.prefix_len() < 31 && it.addr().is_ipv4() && it.broadcast() == attempt.tuple.destination.ip)
    };
    attempt.protocol == Protocol::Udp
        && (requests.any(|event| event.udp.is_some_and(|udp| udp.is_conntrack_reply)) || is_broadcast())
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
    let mut diagnosis = if case.assessment.is_lossy {
        Diagnosis::default()
    } else {
        ranking::choose(case, causes::finders(case.assessment.extent))
    };
    let is_whole = case.assessment.extent == Extent::Node;
    let excuse = is_whole.then(|| as_designed::excuse(case, &mut diagnosis)).flatten();
    let notes = if is_whole { notes::find(case, &diagnosis) } else { Vec::new() };
    describe(case, id, diagnosis.cause, excuse.into_iter().chain(notes).collect())
}

fn describe(case: &Case, id: SmolStr, cause: Option<Cause>, notes: Vec<Note>) -> Report {
    let (attempt, transmission, is_whole) = (case.attempt, case.transmission, case.assessment.extent == Extent::Node);
    let is_udp = attempt.protocol == Protocol::Udp;
    let listener = is_whole.then(|| case.taker()).flatten();
    let reply_time = transmission.reply.on_node().next_back().filter(|_| transmission.is_replied);
    Report {
        id,
        time: case.start.clock.timestamp(attempt.started()),
        node: case.start.node.clone(),
        protocol: attempt.protocol,
        syns: attempt.syns,
        sequence: (!is_udp && attempt.failed_connect().is_none()).then_some(attempt.sequence),
        udp: is_udp.then(|| UdpFlow {
            datagrams: attempt.udp().map_or(0, |udp| udp.count),
            expects_reply: case.expects_reply(),
            dns_response: case.transmission.reply.iter().find_map(|seen| seen.udp?.dns?.response),
        }),
        client: case.client(),
        destination: attempt.tuple.destination,
        dnat: transmission.dnat,
        snat: transmission.snat,
        handled_by: match transmission.dnat {
            Some(_) => HandledBy::Dnat,
            None if case.is_taken_on_node() => HandledBy::Listener,
            None => HandledBy::None,
        },
        outcome: outcome(case, cause.as_ref()),
        reply_microseconds: reply_time.map(|reply| reply.time.since(transmission.started).as_micros() as u64),
        service: match &case.intent {
            Some(intent) => Some(intent.service.clone()),
            None => cause.as_ref().and_then(|cause| causes::service_missed(case, cause.code)),
        },
        pod: case.pod(),
        client_pod: pods::client(case),
        listener: listener.and_then(|socket| case.facts.owner(socket).known()).cloned(),
        rule: rule(case, cause.as_ref()),
        notes,
        cause,
        path: path::steps(transmission, case.start.clock),
        hops: Vec::new(),
        ipvs: ipvs::for_report(case),
    }
}

/// Some causes tell of an end that no probe shows.
fn outcome(case: &Case, cause: Option<&Cause>) -> Outcome {
    use CauseCode::*;
    match (case.assessment.outcome, cause.map(|cause| (cause.code, cause.direction))) {
        // TCP discards these SYNs without a trace.
        (Outcome::Unanswered, Some((NoRoute, Direction::Reply) | (SynQueueFull, _))) => Outcome::Dropped,
        // The pod's refusal is on its way before the SYN is freed, and so before it is followed.
        (_, Some((FirewallReject | RedirectedInPod, _))) if case.assessment.extent == Extent::ClientPod => {
            Outcome::Refused
        }
        (outcome, _) => outcome,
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
