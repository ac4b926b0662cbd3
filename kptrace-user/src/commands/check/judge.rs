//! Decides each port's state from all the evidence. It is pure.

use std::collections::HashMap;

use model::{
    check::{Endpoint, State, Verdict},
    facts::cluster::Source,
    net::Address,
    report::{self, CauseCode, Outcome, Report},
    text,
};

use super::{
    can_be_tried,
    connect::{Connection, Ending},
    destinations, endpoints, is_cluster_ip, outside,
    result::{Path, PortResult, Tried},
    trace::Trial,
};
use crate::commands::ports::{Handling, NoteCode, Role, SYNC_PENDING, Survey};

/// `predictions` are the verdicts on the outside path, by destination.
pub fn port(
    survey: &Survey,
    role: &Role,
    chosen: &[Endpoint],
    trial: &Trial,
    predictions: &HashMap<Address, Verdict>,
) -> PortResult {
    let (verdict, paths) = match untried(survey, role, predictions) {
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
    let endpoints = tried(role, chosen, &paths, trial);
    let (of_endpoints, bad) = of_endpoints(&endpoints, destinations(role).next().is_none());
    // Whether the connection to the port has met a bad pod is chance, so that pod's own verdict stands for it.
    let local = paths.iter().filter(|path| path.dnat.is_none_or(|dnat| !bad.contains(&dnat))).map(|path| &path.local);
    let of_paths = local.chain(paths.iter().flat_map(|path| &path.outside));
    let stale = role.note(NoteCode::StaleRule).map(|note| Verdict::new(State::Warning, &note.summary));
    // Of the equally bad the first wins, so that what was seen comes before what was predicted.
    let all = verdict.iter().chain(of_paths).chain(&of_endpoints).chain(&stale);
    let worst = all.min_by_key(|verdict| std::cmp::Reverse(verdict.state));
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
        is_cluster_ip: is_cluster_ip(role),
        verdict,
        paths,
        endpoints,
        notes: notes.cloned().collect(),
    }
}

fn tried(role: &Role, chosen: &[Endpoint], paths: &[Path], trial: &Trial) -> Vec<Tried> {
    let fails = |address| trial.connections.get(&address).is_some_and(|it| it.ending.failure().is_some());
    // If a pod answers through the Service and not directly, the direct way is not that of a client.
    let is_misleading = paths.iter().filter(|path| path.local.state == State::Ok).any(|path| match path.dnat {
        Some(server) => fails(server),
        None => role.is_policy_local != Some(true) && chosen.iter().all(|it| fails(it.address)),
    });
    let judge = |endpoint: &Endpoint| {
        let connection = trial.connections.get(&endpoint.address)?;
        let verdict = match connection.ending.failure() {
            Some(failure) if connection.ending.is_undecided() || is_misleading => Verdict::new(
                State::Unknown,
                format!("The connection straight to {endpoint} {failure}, which tells nothing."),
            ),
            None if let Ending::Responded(code) = connection.ending
                && let Some(verdict) = client::check::endpoints::of_dns_response(endpoint.address, code) =>
            {
                verdict
            }
            None if let Some(mtu) = trial.mtus.get(&endpoint.address.ip)
                && let Some(verdict) = client::check::mtu::black_hole(&endpoint.to_string(), *mtu) =>
            {
                verdict
            }
            failure => client::check::endpoints::verdict(
                endpoint,
                failure.as_deref(),
                trial.report(connection).map(|it| &**it),
            ),
        };
        Some(Tried { endpoint: endpoint.clone(), verdict })
    };
    chosen.iter().filter_map(judge).collect()
}

/// The verdict on all of a port's endpoints, and the bad pods if others work. A headless Service has no other verdict.
fn of_endpoints(tried: &[Tried], is_headless: bool) -> (Option<Verdict>, Vec<Address>) {
    let having = |state| tried.iter().filter(move |it| it.verdict.state == state);
    let (working, all) = (having(State::Ok).count(), text::count(tried.len(), "endpoint"));
    let Some(first) = having(State::Critical).next() else {
        if let Some(warning) = having(State::Warning).find(|it| !it.endpoint.is_stale) {
            return (Some(warning.verdict.clone()), Vec::new());
        }
        let verdict = match having(State::Unknown).next() {
            Some(unknown) => unknown.verdict.clone(),
            None => Verdict::new(State::Ok, format!("Answered by {working} of {all}.")),
        };
        return (Some(verdict).filter(|_| is_headless && !tried.is_empty()), Vec::new());
    };
    let bad: Vec<_> = having(State::Critical).map(|it| &it.endpoint).filter(|it| working > 0 && !it.is_stale).collect();
    let summary = match bad.len() {
        0 => first.verdict.summary.clone(),
        count => format!("{count} of {all} failing: {}. {}", text::list(&bad), first.verdict.summary),
    };
    (Some(Verdict { summary, ..first.verdict.clone() }), bad.iter().map(|it| it.address).collect())
}

/// Whether the port is not tried, and a prediction would add to its verdict.
pub fn needs_prediction(survey: &Survey, role: &Role) -> bool {
    not_served_here(survey, role).map_or(!can_be_tried(survey, role), |verdict| verdict.cause.is_some())
}

pub fn is_tried(survey: &Survey, role: &Role) -> bool {
    not_served_here(survey, role).is_none() && can_be_tried(survey, role)
}

/// The verdict on a port that is not tried.
pub fn untried(survey: &Survey, role: &Role, predictions: &HashMap<Address, Verdict>) -> Option<Verdict> {
    not_served_here(survey, role).or_else(|| (!can_be_tried(survey, role)).then(|| by_rules(survey, role, predictions)))
}

fn by_rules(survey: &Survey, role: &Role, predictions: &HashMap<Address, Verdict>) -> Verdict {
    let predicted =
        destinations(role).filter_map(|destination| predictions.get(&destination)).max_by_key(|it| it.state);
    let has_rules = endpoints::targets(survey, role).map(|targets| !targets.is_empty());
    match (predicted.filter(|_| !is_cluster_ip(role)), has_rules) {
        (Some(verdict), _) if verdict.cause.is_some() => verdict.clone(),
        _ if role.endpoints.as_ref().is_some_and(Vec::is_empty) => no_endpoints(role),
        _ if role.note(NoteCode::RulesMissing).is_some() && survey.other_proxy.is_none() => rules_missing(role),
        (Some(verdict), _) if verdict.state != State::Ok => verdict.clone(),
        (Some(verdict), _) => {
            Verdict::new(State::Ok, format!("{} Nothing was sent: only DNS must answer.", verdict.summary))
        }
        (None, Some(true)) => {
            Verdict::new(State::Ok, "The rules have endpoints for it. Nothing was sent: only DNS must answer.")
        }
        (None, _) => Verdict::new(
            State::Unknown,
            "It is not DNS, so only its rules could tell, and none of kube-proxy's was found.",
        ),
    }
}

/// The verdict on a port that is not meant to answer on this node.
fn not_served_here(survey: &Survey, role: &Role) -> Option<Verdict> {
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
    if is_cluster_ip(role) {
        return without_connecting_to_cluster_ip(survey, role);
    }
    let all = |handling| !role.serving.is_empty() && role.serving.iter().all(|serving| serving.handling == handling);
    // Without its Node's name, an endpoint on this node could be taken for one elsewhere.
    let is_elsewhere = (all(Handling::Unknown) || all(Handling::RulesMissing) && survey.cluster.is_live)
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

fn without_connecting_to_cluster_ip(survey: &Survey, role: &Role) -> Option<Verdict> {
    let (here, nodes) = (survey.cluster.node.as_ref().unwrap_or(&survey.node), role.endpoint_nodes.as_ref()?);
    if nodes.is_empty() {
        return destinations(role).next().is_none().then(|| no_endpoints(role));
    }
    let is_elsewhere = endpoints::is_internal_policy_local(survey, role) && !nodes.contains(here);
    is_elsewhere
        .then(|| Verdict::new(State::Ok, "As designed: the internal policy is Local, and no pod is on this node."))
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
    let is_connected = connection.ending.failure().is_none();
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
        Ending::Responded(code)
            if let Some(verdict) = client::check::endpoints::of_dns_response(destination, *code) =>
        {
            return verdict;
        }
        Ending::Connected | Ending::Responded(_)
            if dnat.is_none()
                && let Some(note) = role.note(NoteCode::PortShared) =>
        {
            return Verdict::new(
                State::Unknown,
                format!("Something answered, but it was not traced. {}", note.summary),
            );
        }
        Ending::Connected | Ending::ConnectedToListener | Ending::Responded(_) | Ending::Undecided(_) => {
            let pod = report.and_then(|report| report.pod.as_ref()).map(ToString::to_string);
            let by = pod.or(dnat.map(|target| target.to_string())).map(|who| format!(" by {who}")).unwrap_or_default();
            let addresses = text::list(destinations(role).map(|address| address.ip));
            return Verdict::new(State::Ok, format!("Answered{by} via {addresses}."));
        }
        Ending::TimedOut(_) | Ending::Failed(_) => connection.ending.failure().unwrap_or_default(),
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
