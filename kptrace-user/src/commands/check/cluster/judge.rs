//! Decides the state of one NodePort on one node from other nodes' connections to it. It is pure.

use std::{cmp::Reverse, sync::Arc};

use model::{
    check::{Offer, Probe, State, Verdict},
    report::{CauseCode, Outcome, Report},
};
use smol_str::SmolStr;

use super::grid::{Cell, Try};

#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub client: &'a SmolStr,
    pub probe: &'a Probe,
    pub report: Option<&'a Arc<Report>>,
}

pub fn cell(node: &SmolStr, offer: &Offer, trials: Vec<Trial>) -> Cell {
    let mut tries: Vec<Try> = trials.into_iter().map(|trial| judge(node, offer, trial)).collect();
    let working: Vec<_> = tries.iter().filter(|it| it.verdict.state == State::Ok).map(|it| it.destination).collect();
    // The way between two nodes may be at fault, and no real client takes that.
    for it in tries.iter_mut().filter(|it| it.never_met_node && working.contains(&it.destination)) {
        it.verdict.state = it.verdict.state.min(State::Warning);
    }
    // A client that cannot tell does not spoil what another has shown.
    let relevant = tries.iter().filter(|it| it.verdict.state != State::Unknown || !working.contains(&it.destination));
    let worst = relevant.min_by_key(|it| (Reverse(it.verdict.state), it.verdict.cause.is_none())).map(|it| &it.verdict);
    let verdict = offer.verdict.as_ref().or(worst).cloned().unwrap_or_else(|| {
        let why = match offer.destinations.is_empty() {
            true => "The node has no address of the Service's IP family.",
            false => "No other node could try it.",
        };
        Verdict::new(State::Unknown, why)
    });
    Cell { node: node.clone(), port: offer.port, service: offer.service.clone(), verdict, tries }
}

fn judge(node: &SmolStr, offer: &Offer, Trial { client, probe, report }: Trial) -> Try {
    let report = report.filter(|report| probe.agrees_with(report));
    let has_met_node = report.is_some_and(|report| report.hops.iter().any(|hop| hop.node == *node));
    let connection = format!("The connection from {client} to {}", probe.destination);
    let unknown = |words: String| Verdict::new(State::Unknown, words);
    let verdict = match (report.and_then(|report| Some((report, report.cause.as_ref()?))), &probe.failure) {
        (_, Some(failure)) if probe.is_undecided => unknown(format!("{connection} {failure}.")),
        (Some((report, cause)), _) if is_stopped_by_client(report) => {
            unknown(format!("{connection} was stopped on {client} itself. {}", cause.summary))
        }
        // The client has had its answer, whatever became of an earlier one.
        (Some((_, cause)), failure) if failure.is_some() || cause.code != CauseCode::ReplyLost => {
            Verdict::failure(cause.clone())
        }
        (_, Some(failure)) if report.is_none() && probe.is_unrouted => {
            unknown(format!("{connection} {failure}, and no SYN was seen to leave."))
        }
        (_, Some(failure)) => Verdict::new(State::Critical, format!("{connection} {failure}.")),
        (_, None) if offer.has_listener && !has_met_node => {
            unknown(format!("{connection} was answered, but not traced, and a process of the node has that port."))
        }
        (_, None) => {
            let by = report.and_then(|report| report.pod.as_ref()).map(|pod| format!(" by {pod}")).unwrap_or_default();
            Verdict::new(State::Ok, format!("Answered{by}."))
        }
    };
    let is_lost = verdict.cause.as_ref().is_some_and(|cause| cause.code == CauseCode::LostInTransit);
    Try {
        from: client.clone(),
        destination: probe.destination,
        is_traced: has_met_node,
        never_met_node: is_lost && !has_met_node,
        verdict,
        report: report.cloned(),
    }
}

/// Whether the first node's own firewall or routes ended it, on the way out or back.
fn is_stopped_by_client(report: &Report) -> bool {
    let has_dropped = report.hops.first().map_or(report.outcome, |hop| hop.outcome) == Outcome::Dropped;
    has_dropped || report.hops.is_empty() && report.rule.as_ref().is_some_and(|rule| !rule.is_translation)
}
