//! Decides what one attempt shows to be at fault, and sums that up over a watch.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use foldhash::HashSet;
use model::{
    culprit::{self, Answer, Culprit, Failure, Finding, Peer},
    report::{
        Cause, CauseCode, Certainty, Direction, Phase, Report, Scope, Status, StatusEvent, StepPacket, StepPlace,
        StepVerdict,
    },
};

use super::{chain::Part, node_coverage::Nodes};

/// Past these, a new kind of failure is counted only in its node's `end`, and a new server is not noted.
const MAX_FAILURES: usize = 2048;
const MAX_ANSWERS: usize = 16_384;

/// `cause` is that of `blamed`, which is one part of the `whole` attempt.
pub fn of(cause: &Cause, blamed: &Part, whole: &Report, nodes: &Nodes) -> Culprit {
    use CauseCode::*;
    let (own, server) = (&blamed.report, Peer::server_of(whole));
    let node = || Culprit::node(&own.node);
    let service = || whole.service.as_ref().map_or_else(node, |it| Culprit::Service { service: it.name.clone() });
    let is_for_endpoint = whole.dnat.is_some() || whole.pod.is_some();
    let dropped_in = own.path.iter().find(|step| step.verdict == StepVerdict::Dropped).map(|step| step.scope);
    let has_reached_pod = own.path.iter().any(|step| step.scope == Scope::Pod);
    let is_own_pod = server.node.as_ref() == Some(&own.node);
    let next = blamed.next_node(nodes).first().map(|id| &nodes[*id]);
    let untraced =
        || Culprit::Untraced(Peer { node: server.node.clone().or(next.map(|it| it.name.clone())), ..server.clone() });
    let client = || Culprit::Pod(Peer::new(own.client_pod.as_ref(), own.client.ip));
    match cause.code {
        NeighbourTableFull | ConntrackClash | ConntrackInvalid | ConntrackLost => node(),
        TooBigBlocked if dropped_in == Some(Scope::Node) => node(),
        MtuBlackHole | TooBigBlocked => narrow_way(whole, own, cause),
        EndpointGone => Culprit::Pod(server),
        NoReply if cause.phase == Phase::Established && is_own_pod => Culprit::Pod(server),
        NoReply if cause.phase == Phase::Established => untraced(),
        FragmentsLost => sender(whole, own, cause.direction),
        WrongMac if dropped_in.is_some_and(|scope| scope != Scope::Node) => node(),
        _ if own.has_failed_in_client() => client(),
        NoEndpoints | NoLocalEndpoints | StaleRule if blames_kube_proxy(cause) => node(),
        NoEndpoints | NoLocalEndpoints | StaleRule | SourceRange | WrongServicePort | ProtocolMismatch => service(),
        RulesMissing | PortTaken | ForeignDnat | StaleConntrack | Untracked | AddressNotServed => node(),
        BadChecksum | WrongMac => sender(whole, own, cause.direction),
        DuplicateAddress | Misrouted | NotMasqueraded | WrongTunnelPeer => node(),
        EndpointTerminating => Culprit::Pod(server),
        NoRoute | NeighbourUnreachable if has_reached_pod && own.path.iter().all(|step| step.packet.is_request()) => {
            Culprit::Pod(server)
        }
        ReplyLost | ReplyRejected => Culprit::Way { from: Some(own.node.clone()), to: None, is_both_ways: false },
        _ if dropped_in == Some(Scope::Pod) => Culprit::Pod(server),
        NetworkPolicy | AcceptQueueFull | LoopbackBind | WrongFamilyBind | RedirectedInPod | SynQueueFull
        | PortReuse | ReceiveBufferFull | ReplyWrongSource | ServerSilent
            if is_for_endpoint =>
        {
            Culprit::Pod(server)
        }
        TargetPortClosed if has_reached_pod || blamed.left.is_none() => Culprit::Pod(server),
        NoReply if has_reached_pod && cause.direction == Direction::Request => Culprit::Pod(server),
        NoReply if blamed.left.is_some() && is_own_pod => Culprit::Pod(server),
        NeighbourUnreachable if is_own_pod => Culprit::Pod(server),
        NeighbourUnreachable if blamed.left.is_none() => match server.node.as_deref().map(|name| nodes.named(name)) {
            Some([id, ..]) if nodes[*id].is_talking() => Culprit::way(&own.node, &nodes[*id].name),
            Some(_) => untraced(),
            None => node(),
        },
        NoReply | TargetPortClosed if blamed.left.is_some() && !is_own_pod => untraced(),
        _ if blamed.left.is_some() && is_error_from_beyond(cause, own) => untraced(),
        _ => node(),
    }
}

/// The way on which large packets, or the errors about them, are lost. Between two nodes, that is most likely theirs.
fn narrow_way(whole: &Report, own: &Report, cause: &Cause) -> Culprit {
    let server = whole.pod.as_ref().and_then(|pod| pod.node.clone()).filter(|_| cause.code == CauseCode::MtuBlackHole);
    match server.filter(|node| *node != whole.node) {
        Some(server) if cause.direction == Direction::Request => Culprit::way(&whole.node, &server),
        Some(server) => Culprit::way(&server, &whole.node),
        None => Culprit::Way { from: Some(own.node.clone()), to: None, is_both_ways: false },
    }
}

/// Of the packet that `own` received.
fn sender(whole: &Report, own: &Report, direction: Direction) -> Culprit {
    let (before, after) = if direction == Direction::Request { (0, 1) } else { (1, 0) };
    match whole.hops.windows(2).find(|pair| pair[after].node == own.node) {
        Some(pair) => Culprit::node(&pair[before].node),
        None => Culprit::Way { from: None, to: Some(own.node.clone()), is_both_ways: false },
    }
}

/// These causes are about the Service, unless their fix is to start kube-proxy again.
fn blames_kube_proxy(cause: &Cause) -> bool {
    let fix = cause.fix.summary.to_lowercase();
    fix.contains("start kube-proxy") || fix.contains("syncing")
}

fn is_error_from_beyond(cause: &Cause, report: &Report) -> bool {
    let reply = report.path.iter().find(|step| !step.packet.is_request());
    cause.certainty == Certainty::Inferred
        && reply.is_some_and(|step| step.packet == StepPacket::IcmpError && step.place == StepPlace::Received)
}

/// The closed attempts of a watch, as far as they bear on its culprits.
#[derive(Default)]
pub struct Tally {
    /// How often each was seen, and the attempt that tells it best.
    failures: BTreeMap<Failure, (u64, Arc<Report>)>,
    answers: HashSet<Answer>,
}

impl Tally {
    pub fn add(&mut self, report: &Arc<Report>) {
        let Some(failure) = Failure::of(report) else {
            return self.answers.extend(Answer::of(report).filter(|_| self.answers.len() < MAX_ANSWERS));
        };
        if self.failures.len() < MAX_FAILURES || self.failures.contains_key(&failure) {
            let (attempts, example) = self.failures.entry(failure).or_insert_with(|| (0, report.clone()));
            *attempts += 1;
            if report.has_failed_on_entry() >= example.has_failed_on_entry() {
                *example = report.clone();
            }
        }
    }

    /// One for each culprit, the worst first.
    pub fn statuses(&self) -> Vec<Status> {
        let mut groups = BTreeMap::<Culprit, Vec<Failure>>::new();
        for (failure, culprit) in culprit::shared(self.failures.keys().cloned(), &self.answers) {
            groups.entry(culprit).or_default().push(failure);
        }
        let mut found: Vec<_> =
            groups.into_iter().filter_map(|(culprit, group)| self.status(culprit, &group)).collect();
        found.sort_by_key(|(attempts, _)| Reverse(*attempts));
        found.into_iter().map(|(_, status)| status).collect()
    }

    fn status(&self, culprit: Culprit, group: &[Failure]) -> Option<(u64, Status)> {
        let seen = || group.iter().map(|failure| &self.failures[failure]);
        let (attempts, (_, example)) =
            (seen().map(|it| it.0).sum(), seen().max_by_key(|it| (it.1.has_failed_on_entry(), it.0))?);
        let mut services: Vec<_> = group.iter().filter_map(|failure| failure.service.clone()).collect();
        services.sort();
        services.dedup();
        let cause = example.cause.as_ref().map(|cause| Cause { fix: culprit.fix(cause), ..cause.clone() })?;
        let event = StatusEvent::Culprit(Finding { culprit, attempts, services, cause }.into());
        Some((attempts, Status { time: example.time, node: example.blamed_node().clone(), event }))
    }
}
