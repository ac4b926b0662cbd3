//! Decides the state of one port on one node from the connections to it and to its endpoints. It is pure.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    sync::Arc,
};

use model::{
    check::{Endpoint, Offer, Probe, State, Verdict},
    culprit::Culprit,
    net::Address,
    report::{Cause, CauseCode, Certainty, Fix, NoteCode, Outcome, Report},
    text,
};
use smol_str::SmolStr;

use super::{
    endpoints,
    grid::{Cell, Try},
    mtu,
    plan::Node,
};

#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub client: &'a SmolStr,
    pub probe: &'a Probe,
    pub report: Option<&'a Arc<Report>>,
}

pub fn cells<'a>(nodes: &[Node], trials: impl IntoIterator<Item = Trial<'a>>) -> Vec<Cell> {
    let (mut to, mut from) = (HashMap::<Address, Vec<Trial>>::new(), HashMap::new());
    let mut departed = HashSet::new();
    for trial in trials {
        departed.extend(trial.probe.has_departed.then_some(trial.probe.destination));
        let trial = Trial { report: trial.report.filter(|report| trial.probe.agrees_with(report)), ..trial };
        to.entry(trial.probe.destination).or_default().push(trial);
        from.insert((trial.client, trial.probe.destination), trial);
    }
    let cell = |node: &Node, offer: &Offer| {
        let own = |address: &Address| from.get(&(&node.name, *address)).copied();
        let mut tries: Vec<_> = match offer.is_cluster_ip {
            true => offer.destinations.iter().filter_map(own).map(|it| it.judged(it.plainly())).collect(),
            false => {
                let trials = offer.destinations.iter().filter_map(|it| to.get(it)).flatten();
                trials.filter(|it| *it.client != node.name).map(|it| to_node_port(node, offer, *it)).collect()
            }
        };
        let endpoints = offer.endpoints.iter().filter_map(|it| Some(to_endpoint(it, own(&it.address)?)));
        let mut endpoints: Vec<_> = endpoints.collect();
        tries.iter_mut().chain(&mut endpoints).for_each(|it| excuse_departed(it, &departed));
        cell(&node.name, offer, tries, endpoints)
    };
    nodes.iter().flat_map(|node| node.offers.iter().map(|offer| cell(node, offer))).collect()
}

/// A pod that ends during the check, as in a rollout, leaves nothing to mend.
fn excuse_departed(it: &mut Try, departed: &HashSet<Address>) {
    let server = it.report.as_ref().and_then(|report| report.dnat).unwrap_or(it.destination);
    if it.verdict.state == State::Critical && departed.contains(&server) {
        let summary = format!("A connection to {server} failed, but that pod has left the Service since. Check again.");
        it.verdict = Verdict::new(State::Unknown, summary);
    }
}

fn cell(node: &SmolStr, offer: &Offer, mut tries: Vec<Try>, mut endpoints: Vec<Try>) -> Cell {
    let answered = || tries.iter().filter(|it| it.verdict.state == State::Ok);
    let working: Vec<_> = answered().map(|it| it.destination).collect();
    let reached: Vec<_> = answered().filter_map(|it| it.report.as_ref()?.dnat).collect();
    // The way between two nodes may be at fault, and no real client takes that.
    for it in tries.iter_mut().filter(|it| it.never_met_node && working.contains(&it.destination)) {
        it.verdict.state = it.verdict.state.min(State::Warning);
    }
    // If a pod answers through the Service and not directly, the direct way is not that of a client.
    let has_failed = |it: &Try| it.verdict.state == State::Critical;
    if let Some(server) = endpoints.iter().find(|it| has_failed(it) && reached.contains(&it.destination)) {
        let summary = format!("{} answers {node} through the Service, though not directly.", server.destination);
        let verdict = Verdict::new(State::Unknown, summary);
        endpoints.iter_mut().filter(|it| has_failed(it)).for_each(|it| it.verdict = verdict.clone());
    }
    let own: Vec<_> =
        offer.verdict.iter().chain(&offer.stale).map(|verdict| as_said_by(node, offer, verdict)).collect();
    // A client that cannot tell does not spoil what another has shown.
    let relevant = tries.iter().filter(|it| it.verdict.state != State::Unknown || !working.contains(&it.destination));
    let shown = endpoints.iter().filter(|it| it.verdict.state == State::Critical || offer.destinations.is_empty());
    let untried =
        offer.verdict.is_none() && tries.is_empty() && (!offer.destinations.is_empty() || endpoints.is_empty());
    let untried = untried.then(|| match (offer.destinations.is_empty(), offer.is_cluster_ip) {
        (true, false) => Verdict::new(State::Unknown, "The node has no address of the Service's IP family."),
        (true, true) => Verdict::new(State::Unknown, "The Service has no ClusterIP, and no endpoint was tried."),
        (false, false) => Verdict::new(State::Unknown, "No other node could try it."),
        (false, true) => Verdict::new(State::Unknown, "The node did not say how its connection went."),
    });
    let all = own.iter().chain(relevant.chain(shown).map(|it| &it.verdict)).chain(&untried);
    let worst = all.min_by_key(|verdict| (Reverse(verdict.state), verdict.cause.is_none()));
    let verdict = worst.cloned().unwrap_or_else(|| Verdict::new(State::Unknown, "No connection could tell."));
    let (port, service, is_cluster_ip) = (offer.port, offer.service.clone(), offer.is_cluster_ip);
    Cell { node: node.clone(), port, service, is_cluster_ip, verdict, own, tries, endpoints }
}

/// What a node has found by itself, so that it says which node that is.
fn as_said_by(node: &SmolStr, offer: &Offer, verdict: &Verdict) -> Verdict {
    let culprit = match (verdict.cause.as_ref().map(|cause| cause.code), &offer.service) {
        (Some(CauseCode::NoEndpoints), Some(service)) => Culprit::Service { service: service.name.clone() },
        _ => Culprit::node(node),
    };
    about(node, culprit, verdict.clone())
}

pub fn about(node: &SmolStr, culprit: Culprit, Verdict { state, summary, cause }: Verdict) -> Verdict {
    let cause = cause.map(|mut cause| {
        for words in cause.evidence.iter_mut().chain([&mut cause.summary, &mut cause.fix.summary]) {
            *words = text::naming(words, node);
        }
        Cause { node: Some(node.clone()), culprit: Some(culprit), ..cause }
    });
    Verdict { state, summary: text::naming(&summary, node), cause }
}

impl Trial<'_> {
    fn connection(&self) -> String {
        format!("The connection from {} to {}", self.client, self.probe.destination)
    }

    /// The client has had its answer, whatever became of an earlier one.
    fn cause(&self) -> Option<&Cause> {
        self.report?.cause.as_ref().filter(|cause| self.probe.failure.is_some() || cause.code != CauseCode::ReplyLost)
    }

    fn judged(&self, verdict: Verdict) -> Try {
        let (from, destination, report) = (self.client.clone(), self.probe.destination, self.report.cloned());
        Try { from, destination, pod: None, is_traced: report.is_some(), never_met_node: false, verdict, report }
    }

    /// Why its failure is nothing to mend, as the rest of a sentence.
    fn excuse(&self) -> Option<&'static str> {
        self.probe.failure.as_ref()?;
        let (report, code) = (self.report, self.cause().map(|cause| cause.code));
        let is_sync_pending = report.is_some_and(|it| it.notes.iter().any(|note| note.code == NoteCode::SyncPending));
        // kube-proxy's rule that rejected it may be gone by the time that the rules are read.
        let may_have_had_no_endpoints = code == Some(CauseCode::NoEndpoints)
            || code == Some(CauseCode::FirewallReject) && report.is_some_and(|it| it.rule.is_none());
        if is_sync_pending || self.probe.has_service_changed && may_have_had_no_endpoints {
            return Some("failed while the Service's endpoints were changing. Check again.");
        }
        (code == Some(CauseCode::StaleConntrack)).then_some("met an older conntrack entry for its own source port.")
    }

    /// By the connection's end and its cause alone.
    pub fn plainly(&self) -> Verdict {
        if let Some(excuse) = self.excuse() {
            return Verdict::new(State::Unknown, format!("{} {excuse}", self.connection()));
        }
        match (self.cause(), &self.probe.failure) {
            (_, Some(failure)) if self.probe.is_undecided => {
                Verdict::new(State::Unknown, format!("{} {failure}.", self.connection()))
            }
            (Some(cause), _) => Verdict::failure(cause.clone()),
            (None, Some(failure)) => Verdict::new(State::Critical, format!("{} {failure}.", self.connection())),
            (None, None)
                if let Some(verdict) = self
                    .probe
                    .dns_response
                    .and_then(|code| endpoints::of_dns_response(self.probe.destination, code)) =>
            {
                verdict
            }
            (None, None) => {
                let by = self.report.and_then(|report| report.pod.as_ref()).map(|pod| format!(" by {pod}"));
                Verdict::new(State::Ok, format!("Answered{}.", by.unwrap_or_default()))
            }
        }
    }
}

fn to_endpoint(endpoint: &Endpoint, trial: Trial) -> Try {
    let Trial { client, probe, report } = trial;
    let verdict = match endpoints::verdict(endpoint, probe.failure.as_deref(), report.map(|it| &**it)) {
        _ if probe.is_undecided => trial.plainly(),
        _ if let Some(verdict) =
            probe.mtu.and_then(|it| mtu::between(client, endpoint.node(), &endpoint.to_string(), it)) =>
        {
            verdict
        }
        verdict if endpoint.is_stale || verdict.state != State::Critical => {
            about(client, Culprit::node(client), verdict)
        }
        verdict if verdict.cause.is_some() => verdict,
        _ if report.is_none() && probe.is_unrouted => {
            let summary =
                format!("This node has no route to {endpoint}: connecting failed at once, and no packet left.");
            let fix =
                Fix::new(format!("On this node, see `ip route get {}`, and restore the route.", endpoint.address.ip));
            about(
                client,
                Culprit::node(client),
                Verdict::failure(Cause::new(CauseCode::NoRoute, Certainty::Inferred, summary).fix(fix)),
            )
        }
        _ => trial.plainly(),
    };
    Try { pod: endpoint.pod.clone(), ..trial.judged(verdict) }
}

fn to_node_port(node: &Node, offer: &Offer, trial: Trial) -> Try {
    let Trial { client, probe, report } = trial;
    let has_met_node = report.is_some_and(|report| report.hops.iter().any(|hop| hop.node == node.name));
    let unknown = |words: String| Verdict::new(State::Unknown, format!("{} {words}", trial.connection()));
    // A machine that is off does not answer ARP, which the client sees as a drop of its own.
    let is_off = |cause: &Cause| !node.has_agent && cause.code == CauseCode::NeighbourUnreachable;
    let verdict = match (report.zip(trial.cause()), &probe.failure) {
        _ if probe.is_undecided || trial.excuse().is_some() => trial.plainly(),
        (Some((report, cause)), _) if is_stopped_by_client(report) && !is_off(cause) => {
            unknown(format!("was stopped on {client} itself. {}", cause.summary))
        }
        (_, Some(failure)) if report.is_none() && probe.is_unrouted => {
            unknown(format!("{failure}, and no SYN was seen to leave."))
        }
        // The client's cause says only that the fault lies further on.
        (Some((_, cause)), _) if !has_met_node && cause.code != CauseCode::LostInTransit => {
            Trial { report: None, ..trial }.plainly()
        }
        (None, None) if offer.has_listener && !has_met_node => {
            unknown("was answered, but not traced, and a process of the node has that port.".into())
        }
        _ => trial.plainly(),
    };
    let is_lost = verdict.cause.as_ref().is_some_and(|cause| cause.code == CauseCode::LostInTransit);
    Try { is_traced: has_met_node, never_met_node: is_lost && !has_met_node, ..trial.judged(verdict) }
}

/// Whether the first node's own firewall or routes ended it, on the way out or back.
fn is_stopped_by_client(report: &Report) -> bool {
    let has_dropped = report.hops.first().map_or(report.outcome, |hop| hop.outcome) == Outcome::Dropped;
    has_dropped || report.hops.is_empty() && report.rule.as_ref().is_some_and(|rule| !rule.is_translation)
}
