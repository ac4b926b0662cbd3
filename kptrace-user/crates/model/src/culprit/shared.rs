//! Groups failures by what they share. One attempt can blame only its own pod, or its own two nodes.

use std::collections::{BTreeMap, BTreeSet};

use smol_str::SmolStr;

use super::{Culprit, Peer};
use crate::{
    facts::ObjectName,
    report::{CauseCode, Outcome, Report},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Failure {
    /// As this failure alone shows it.
    pub culprit: Culprit,
    pub code: Option<CauseCode>,
    pub service: Option<ObjectName>,
}

/// A server that has answered.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Answer {
    pub server: Peer,
    pub service: Option<ObjectName>,
}

impl Failure {
    /// `None` unless the attempt has a cause with a culprit.
    pub fn of(report: &Report) -> Option<Self> {
        let cause = report.cause.as_ref()?;
        Some(Self { culprit: cause.culprit.clone()?, code: Some(cause.code), service: service_of(report) })
    }
}

impl Answer {
    pub fn of(report: &Report) -> Option<Self> {
        let has_worked = report.outcome == Outcome::Answered && report.cause.is_none();
        has_worked.then(|| Self { server: Peer::server_of(report), service: service_of(report) })
    }
}

fn service_of(report: &Report) -> Option<ObjectName> {
    report.service.as_ref().map(|service| service.name.clone())
}

/// The culprit of each failure, in the light of all the others and of what worked.
pub fn shared<'a>(
    failures: impl IntoIterator<Item = Failure>,
    answers: impl IntoIterator<Item = &'a Answer>,
) -> BTreeMap<Failure, Culprit> {
    let mut culprits = failures.into_iter().map(|failure| (failure.clone(), failure.culprit)).collect();
    let answers: Vec<_> = answers.into_iter().collect();
    blame_services(&mut culprits, &answers);
    blame_nodes(&mut culprits, &answers);
    follow_the_traced(&mut culprits);
    blame_ways(&mut culprits);
    culprits
}

type Culprits = BTreeMap<Failure, Culprit>;

/// If several pods of a Service fail alike and no other works, the fault is in what they were made from.
fn blame_services(culprits: &mut Culprits, answers: &[&Answer]) {
    let mut pods = BTreeMap::<_, BTreeSet<Peer>>::new();
    for failure in culprits.keys() {
        // A pod that cannot be reached has not had its say.
        let is_pods_own = failure.code != Some(CauseCode::NeighbourUnreachable);
        if let (Culprit::Pod(pod), Some(service), true) = (&failure.culprit, &failure.service, is_pods_own) {
            pods.entry((service.clone(), failure.code)).or_default().insert(pod.clone());
        }
    }
    pods.retain(|(service, _), pods| {
        let mut working = answers.iter().filter(|answer| answer.service.as_ref() == Some(service));
        pods.len() > 1 && working.all(|answer| pods.contains(&answer.server))
    });
    for (failure, culprit) in culprits.iter_mut().filter(|(_, culprit)| matches!(culprit, Culprit::Pod(_))) {
        if let Some(service) = failure.service.clone().filter(|it| pods.contains_key(&(it.clone(), failure.code))) {
            *culprit = Culprit::Service { service };
        }
    }
}

/// Pods that are out of reach share their node, if none of its pods answers.
fn blame_nodes(culprits: &mut Culprits, answers: &[&Answer]) {
    let out_of_reach = |failure: &Failure, culprit: &Culprit| match (culprit, failure.code) {
        (Culprit::Untraced(peer), _)
        | (Culprit::Pod(peer), Some(CauseCode::NeighbourUnreachable | CauseCode::NoReply)) => {
            Some((peer.node.clone()?, peer.clone()))
        }
        _ => None,
    };
    let mut pods = BTreeMap::<SmolStr, BTreeSet<Peer>>::new();
    for (node, pod) in culprits.iter().filter_map(|(failure, culprit)| out_of_reach(failure, culprit)) {
        pods.entry(node).or_default().insert(pod);
    }
    let working: BTreeSet<_> = answers.iter().filter_map(|answer| answer.server.node.as_ref()).collect();
    for (failure, culprit) in culprits.iter_mut() {
        let Some((node, _)) = out_of_reach(failure, culprit) else { continue };
        let are_all_silent = pods[&node].len() > 1 && !working.contains(&node);
        match culprit {
            Culprit::Untraced(peer) if are_all_silent => *peer = Peer { node: Some(node), ..Peer::default() },
            Culprit::Pod(_) if are_all_silent => *culprit = Culprit::Node { node },
            _ => {}
        }
    }
}

/// What only vanished is put down to a fault that was seen in the same place.
fn follow_the_traced(culprits: &mut Culprits) {
    let (mut seen, mut misrouting) = (BTreeMap::new(), BTreeSet::new());
    for (failure, culprit) in culprits.iter().filter(|(failure, _)| !matches!(failure.culprit, Culprit::Untraced(_))) {
        seen.extend([(failure.culprit.clone(), culprit.clone()), (culprit.clone(), culprit.clone())]);
        if matches!(failure.code, Some(CauseCode::NoRoute | CauseCode::ReplyMisrouted)) {
            misrouting.insert(culprit.clone());
        }
    }
    for (failure, culprit) in culprits.iter_mut() {
        let found = match &failure.culprit {
            Culprit::Untraced(peer) => {
                seen.get(&Culprit::Pod(peer.clone())).or_else(|| seen.get(&Culprit::node(peer.node.as_ref()?)))
            }
            Culprit::Way { from: Some(sender), .. } => misrouting.get(&Culprit::node(sender)),
            _ => None,
        };
        found.into_iter().for_each(|found| culprit.clone_from(found));
    }
}

/// A sender and a receiver.
type Link = (SmolStr, SmolStr);

fn link(culprit: &Culprit) -> Option<Link> {
    let Culprit::Way { from, to, .. } = culprit else { return None };
    from.clone().zip(to.clone())
}

/// The node with the most broken links takes them, then the next, until each link that is left stands alone.
fn blame_ways(culprits: &mut Culprits) {
    let mut left: BTreeSet<Link> = culprits.values().filter_map(link).collect();
    let (links, nodes) = (left.len(), peers(&left).len());
    let mut ways = BTreeMap::new();
    while let Some((node, _)) = peers(&left).into_iter().filter(|(_, peers)| *peers > 1).max_by_key(|it| it.1) {
        let own: Vec<_> = left.extract_if(.., |(from, to)| *from == node || *to == node).collect();
        let (is_sender, is_receiver) = (own.iter().any(|it| it.0 == node), own.iter().any(|it| it.1 == node));
        let (from, to) = if is_receiver { (None, Some(node)) } else { (Some(node), None) };
        let way = Culprit::Way { from, to, is_both_ways: is_sender && is_receiver };
        ways.extend(own.into_iter().map(|link| (link, way.clone())));
    }
    for link @ (from, to) in &left {
        let is_both_ways = left.contains(&(to.clone(), from.clone()));
        let (from, to) = if is_both_ways { (from.min(to), from.max(to)) } else { (from, to) };
        ways.insert(link.clone(), Culprit::Way { from: Some(from.clone()), to: Some(to.clone()), is_both_ways });
    }
    // Where it takes half of the nodes to explain the links, no node is special.
    let found = ways.values().collect::<BTreeSet<_>>().len();
    let is_everywhere = found > 1 && 2 * found >= nodes && links > nodes;
    for culprit in culprits.values_mut() {
        match link(culprit) {
            Some(_) if is_everywhere => *culprit = Culprit::Way { from: None, to: None, is_both_ways: true },
            Some(link) => *culprit = ways[&link].clone(),
            None => {}
        }
    }
}

/// With how many others each node has a broken link.
fn peers(links: &BTreeSet<Link>) -> BTreeMap<SmolStr, usize> {
    let pairs: BTreeSet<_> = links.iter().flat_map(|(from, to)| [(from, to), (to, from)]).collect();
    let mut peers = BTreeMap::new();
    pairs.into_iter().for_each(|(node, _)| *peers.entry(node.clone()).or_default() += 1);
    peers
}
