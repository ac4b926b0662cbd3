//! Decides each NodePort's state from all the evidence. It is pure.

use std::collections::HashMap;

use model::{
    check::{State, Verdict},
    facts::cluster::Source,
    net::Address,
    report::{self, CauseCode, Outcome, Report},
    text,
};

use super::{
    connect::{Connection, Ending},
    destinations, outside,
    result::{Path, PortResult},
    trace::Trial,
};
use crate::commands::ports::{Handling, NoteCode, Role, SYNC_PENDING, Survey};

/// `predictions` are the verdicts on the outside path, by destination.
pub fn port(survey: &Survey, role: &Role, trial: &Trial, predictions: &HashMap<Address, Verdict>) -> PortResult {
    let (verdict, paths) = match without_connecting(survey, role) {
        Some(verdict) => (Some(verdict), Vec::new()),
        None => {
            let connections = destinations(role).filter_map(|destination| trial.connections.get(&destination));
            (
                None,
                connections
                    .map(|it| {
                        path(survey, role, it, trial.report(it).map(|it| &**it), predictions.get(&it.destination))
                    })
                    .collect(),
            )
        }
    };
    let of_paths = || paths.iter().map(|path: &Path| &path.local).chain(paths.iter().flat_map(|path| &path.outside));
    let stale = role.note(NoteCode::StaleRule).map(|note| Verdict::new(State::Warning, &note.summary));
    // Of the equally bad the first wins, so that what was seen comes before what was predicted.
    let worst = verdict.iter().chain(of_paths()).chain(&stale).min_by_key(|verdict| std::cmp::Reverse(verdict.state));
    let verdict = worst
        .cloned()
        .unwrap_or_else(|| Verdict::new(State::Unknown, "This node has no address of the Service's IP family."));
    let verdict = outside::with_predicted_cause(verdict, role, predictions);
    let is_served_otherwise = !survey.has_kube_proxys_rules() && paths.iter().any(|it| it.local.state == State::Ok);
    let notes = role.notes.iter().filter(|note| !is_served_otherwise || note.code != NoteCode::RulesMissing);
    PortResult {
        protocol: role.protocol,
        port: role.port,
        service: role.service.clone(),
        verdict,
        paths,
        notes: notes.cloned().collect(),
    }
}

pub fn fails_without_connecting(survey: &Survey, role: &Role) -> bool {
    without_connecting(survey, role).is_some_and(|verdict| verdict.cause.is_some())
}

/// The verdict on a NodePort that is not meant to answer on this node.
pub fn without_connecting(survey: &Survey, role: &Role) -> Option<Verdict> {
    let is_deleted =
        survey.cluster.is_live && role.service.as_ref().is_some_and(|service| service.source == Source::Rules);
    if is_deleted {
        return role.note(NoteCode::StaleRule).map(|note| Verdict::new(State::Warning, &note.summary));
    }
    if let Some(proxy) = &role.proxy_name {
        return Some(Verdict::new(
            State::Ok,
            format!("Not checked: its label service-proxy-name leaves it to {proxy}."),
        ));
    }
    if role.is_sync_pending {
        return Some(Verdict::new(State::Ok, format!("Not checked. {SYNC_PENDING}")));
    }
    let all = |handling| !role.serving.is_empty() && role.serving.iter().all(|serving| serving.handling == handling);
    // Without its Node's name, an endpoint on this node could be taken for one elsewhere.
    let is_elsewhere = all(Handling::Unknown)
        && survey.cluster.node.is_some()
        && role.is_policy_local == Some(true)
        && role.endpoint_nodes.as_ref().is_some_and(|nodes| !nodes.is_empty());
    if !all(Handling::NoLocalEndpoints) && !is_elsewhere {
        return None;
    }
    if survey.cluster.is_live && role.is_policy_local == Some(false) {
        let summary = "The policy is not Local, yet kube-proxy's rules still drop what comes from outside.";
        return Some(Verdict::inferred(CauseCode::StaleRule, summary.into()));
    }
    let here = survey.cluster.node.as_ref().unwrap_or(&survey.node);
    let nodes = role.endpoint_nodes.as_ref().filter(|_| survey.cluster.is_live || is_elsewhere);
    match nodes {
        Some(nodes) if nodes.contains(here) && is_elsewhere => None,
        Some(nodes) if nodes.contains(here) => Some(Verdict::inferred(
            CauseCode::NoLocalEndpoints,
            format!(
                "The policy is Local and a ready pod is on {here}, yet kube-proxy drops what comes from outside: it has the wrong node name, or is not syncing."
            ),
        )),
        Some(nodes) if nodes.is_empty() => Some(no_endpoints(role)),
        _ => Some(Verdict::new(State::Ok, "As designed: the policy is Local, and no pod is on this node.")),
    }
}

fn path(
    survey: &Survey,
    role: &Role,
    connection: &Connection,
    report: Option<&Report>,
    outside: Option<&Verdict>,
) -> Path {
    let destination = connection.destination;
    let is_missing = handling(role, destination) == Some(Handling::RulesMissing);
    let local = local(survey, role, connection, report);
    let judge_outside = |verdict: &Verdict| match verdict.cause {
        _ if is_missing && !survey.has_kube_proxys_rules() && local.state == State::Ok => {
            outside::cannot_judge(&"the port answers with no rules of kube-proxy's, so another proxy serves it")
        }
        // The jump from OUTPUT may be there while the one from PREROUTING is not.
        None if is_missing => rules_missing(role),
        _ => verdict.clone(),
    };
    Path {
        destination,
        is_traced: report.is_some(),
        dnat: report.and_then(|report| report.dnat),
        pod: report.and_then(|report| report.pod.clone()),
        outside: outside.map(judge_outside),
        local,
    }
}

fn local(survey: &Survey, role: &Role, connection: &Connection, report: Option<&Report>) -> Verdict {
    let destination = connection.destination;
    let is_connected = matches!(connection.ending, Ending::Connected | Ending::ConnectedToListener);
    // A report of an earlier SYN's fate says nothing of the one that got through.
    let report = report.filter(|report| !is_connected || report.outcome == Outcome::Answered);
    if let Some(cause) = report.and_then(|report| report.cause.clone()) {
        return Verdict::failure(cause);
    }
    if report.is_some_and(|it| !is_connected && it.notes.iter().any(|note| note.code == report::NoteCode::SyncPending))
    {
        return Verdict::new(State::Ok, format!("Not checked. {SYNC_PENDING}"));
    }
    let dnat = report.and_then(|report| report.dnat);
    let is_endpoint = role.endpoints.iter().flatten().any(|endpoint| *endpoint == destination);
    let failure = match &connection.ending {
        Ending::ConnectedToListener if !is_endpoint && dnat.is_none() => {
            let listener = survey.listeners_on(role.protocol, role.port).find(|listener| listener.takes(destination));
            let who = listener.map_or("a process of the node".into(), |listener| survey.owner_name(listener.socket));
            let summary =
                format!("No rule translated the SYN to {destination}, so {who} answered in place of the Service.");
            return Verdict::inferred(CauseCode::PortTaken, summary);
        }
        Ending::Undecided(error) if dnat.is_none() => {
            return Verdict::new(State::Unknown, format!("The connection to {destination} tells nothing: {error}."));
        }
        Ending::Connected
            if dnat.is_none()
                && let Some(note) = role.note(NoteCode::PortShared) =>
        {
            return Verdict::new(
                State::Unknown,
                format!("Something answered, but it was not traced. {}", note.summary),
            );
        }
        Ending::Connected | Ending::ConnectedToListener | Ending::Undecided(_) => {
            let pod = report.and_then(|report| report.pod.as_ref()).map(ToString::to_string);
            let by = pod.or(dnat.map(|target| target.to_string())).map(|who| format!(" by {who}")).unwrap_or_default();
            let addresses = text::list(destinations(role).map(|address| address.ip));
            return Verdict::new(State::Ok, format!("Answered{by} via {addresses}."));
        }
        Ending::TimedOut(limit) => format!("got no answer in {limit:?}"),
        Ending::Failed(error) => format!("failed: {}", error.kind()),
    };
    match handling(role, destination) {
        Some(Handling::RulesMissing) => rules_missing(role),
        _ if role.endpoints.as_ref().is_some_and(Vec::is_empty) => no_endpoints(role),
        _ => Verdict::new(State::Critical, format!("The connection to {destination} {failure}.")),
    }
}

fn handling(role: &Role, destination: Address) -> Option<Handling> {
    role.serving.iter().find(|serving| serving.family == destination.family()).map(|serving| serving.handling)
}

fn rules_missing(role: &Role) -> Verdict {
    let summary = role.note(NoteCode::RulesMissing).map_or(&role.summary, |note| &note.summary);
    Verdict::inferred(CauseCode::RulesMissing, summary.clone())
}

fn no_endpoints(role: &Role) -> Verdict {
    Verdict::inferred(CauseCode::NoEndpoints, format!("{} has no ready endpoint.", role.service_name()))
}
