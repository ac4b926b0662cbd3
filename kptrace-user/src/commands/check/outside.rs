//! Judges the way of a SYN from outside, which no connection from the node itself can take.

use std::collections::HashMap;

use anyhow::Result;
use client::explain::Cluster;
use engine::predict::{PredictedPath, Prediction, Syn};
use kubernetes::Snapshot;
use model::{
    check::{State, Verdict},
    net::{Address, Protocol},
    report::{CauseCode, HandledBy},
};

use super::destinations;
use crate::commands::{explain, ports::Role};

pub async fn predict(
    destinations: Vec<Address>,
    protocol: Protocol,
    cluster: &Snapshot,
) -> Result<HashMap<Address, Verdict>> {
    if destinations.is_empty() {
        return Ok(HashMap::new());
    }
    let cluster = Cluster::new(cluster);
    let predicting = tokio::task::spawn_blocking(move || {
        let outside = explain::live(cluster, protocol);
        let judge = |to: Address| match &outside {
            Ok(outside) => {
                match outside.predict_syn(Syn { port: to.port, family: to.family(), from: None, to: Some(to.ip) }) {
                    Prediction::Judged(paths) => verdict(protocol, &paths),
                    Prediction::CannotJudge { reason, .. } => cannot_judge(&reason),
                }
            }
            Err(error) => cannot_judge(error),
        };
        destinations.into_iter().map(|to| (to, judge(to))).collect()
    });
    Ok(predicting.await?)
}

/// Each predicted path is the way of some share of the clients, so one that fails is a failure.
fn verdict(protocol: Protocol, paths: &[PredictedPath]) -> Verdict {
    let request = protocol.request();
    let failing: Vec<_> = paths.iter().filter_map(|predicted| predicted.report.cause.as_ref()).collect();
    match failing.iter().min_by_key(|cause| cause.code == CauseCode::StaleRule) {
        // One look cannot tell rules that stay behind from those that kube-proxy is about to write.
        Some(&cause) if cause.code == CauseCode::StaleRule => {
            Verdict { state: State::Warning, ..Verdict::failure(cause.clone()) }
        }
        Some(&cause) => {
            let who = if failing.len() == paths.len() { "Outside clients" } else { "Some outside clients" };
            Verdict { summary: format!("{who} fail. {}", cause.summary), ..Verdict::failure(cause.clone()) }
        }
        None if paths.iter().all(|predicted| predicted.report.handled_by == HandledBy::Dnat) => {
            Verdict::new(State::Ok, format!("The rules translate a {request} from outside and let it pass."))
        }
        None => cannot_judge(&format!("no rule translates the {request}")),
    }
}

pub fn cannot_judge(reason: &dyn std::fmt::Display) -> Verdict {
    Verdict::new(State::Unknown, format!("The outside path cannot be judged: {reason}. --local-only leaves it out."))
}

/// A verdict that rests on the survey alone has no evidence and no fix. A prediction with its cause has both.
pub fn with_predicted_cause(verdict: Verdict, role: &Role, predictions: &HashMap<Address, Verdict>) -> Verdict {
    let Some(code) = verdict.cause.as_ref().filter(|cause| cause.evidence.is_empty()).map(|cause| cause.code) else {
        return verdict;
    };
    let mut predicted = destinations(role).filter_map(|destination| predictions.get(&destination)?.cause.as_ref());
    Verdict { cause: predicted.find(|cause| cause.code == code).cloned().or(verdict.cause), ..verdict }
}
