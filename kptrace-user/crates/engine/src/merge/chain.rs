//! One node's part of an attempt, and the order in which the SYN went through the parts.

use std::{cmp::Reverse, sync::Arc};

use model::{
    net::Tuple,
    report::{Report, Scope, Step, StepPlace},
    time::Moment,
};

use super::{
    node_coverage::{NodeCoverage, NodeId, Nodes, Span},
    open_attempts::weight,
};

pub struct Part {
    pub node: NodeId,
    pub report: Arc<Report>,
    pub is_asked: bool,
    pub arrived: Tuple,
    /// The SYN's tuple as it left for another machine, if it did.
    pub left: Option<Tuple>,
    pub syns: u32,
    /// When its latest report came.
    pub heard_at: Moment,
    /// When its last step was taken.
    pub last_step: Span,
    pub closed_at: Option<Moment>,
    pub weight: usize,
    arrival: Arrival,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Identity {
    /// Its sequence number.
    Syn(u32),
    Flow,
    Connection,
}

/// How the SYN came to a node, in the order in which it can do so on one way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Arrival {
    MadeHere,
    ForTunnel,
    Bare,
    FromTunnel,
}

impl Part {
    pub fn new(id: NodeId, node: &NodeCoverage, report: Arc<Report>, is_asked: bool, now: Moment) -> Self {
        let (arrived, departure) =
            (Tuple { source: report.client, destination: report.destination }, departure(&report));
        let translated = Tuple {
            source: report.snat.unwrap_or(arrived.source),
            destination: report.dnat.unwrap_or(arrived.destination),
        };
        let left = departure.map(|step| Tuple { source: step.source, destination: step.destination });
        let left = left.or((report.is_without_handshake() && translated != arrived).then_some(translated));
        let arrival = match report.path.first().filter(|step| step.place == StepPlace::Received) {
            None => Arrival::MadeHere,
            Some(step) if step.tunnel.is_some() => Arrival::FromTunnel,
            Some(_) if departure.is_some_and(|step| step.tunnel.is_some()) => Arrival::ForTunnel,
            Some(_) => Arrival::Bare,
        };
        Self {
            node: id,
            is_asked,
            arrived,
            left,
            arrival,
            syns: report.syns,
            heard_at: now,
            last_step: node.span_of(report.path.last().map_or(report.time, |step| step.time), now),
            closed_at: None,
            weight: weight(&report),
            report,
        }
    }

    /// With a tuple, what another node knows the same attempt by. A UDP flow has only its tuple, and so may an old connection.
    pub fn identity(&self) -> Option<Identity> {
        match self.report.udp {
            Some(_) => Some(Identity::Flow),
            None if self.report.is_without_handshake() => Some(Identity::Connection),
            None => self.report.sequence.map(Identity::Syn),
        }
    }

    pub fn departure(&self) -> Option<&Step> {
        departure(&self.report)
    }

    /// Whether the SYN looks as if another traced node had sent it on.
    pub fn may_follow_another(&self, nodes: &Nodes) -> bool {
        let is_for_endpoint = !self.is_asked || self.report.dnat.is_none() && self.report.pod.is_some();
        let is_from_node = || nodes.owning(self.arrived.source.ip).iter().any(|owner| *owner != self.node);
        nodes.has_several_nodes()
            && self.arrival != Arrival::MadeHere
            && self.report.client_pod.is_none()
            && (self.arrival == Arrival::FromTunnel || is_for_endpoint || is_from_node())
    }

    /// The traces of the node that the SYN left for.
    pub fn next_node<'a>(&self, nodes: &'a Nodes) -> &'a [NodeId] {
        let Some(step) = self.departure() else { return &[] };
        let pod_node = self.report.pod.as_ref().and_then(|pod| pod.node.as_deref());
        let candidates = [
            pod_node.map_or(&[][..], |name| nodes.named(name)),
            nodes.owning(step.tunnel.map_or(step.destination, |tunnel| tunnel.destination).ip),
        ];
        let found = candidates.into_iter().find(|found| !found.is_empty()).unwrap_or_default();
        if found.iter().any(|id| nodes[*id].name == nodes[self.node].name) { &[] } else { found }
    }

    /// Whether another node can be expected to report the rest.
    pub fn has_successor(&self, nodes: &Nodes) -> bool {
        let would_report = |node: &NodeCoverage| {
            node.is_talking()
                && self.left.is_some_and(|tuple| node.selects_since(self.report.protocol, tuple).is_some())
        };
        self.next_node(nodes).iter().any(|id| would_report(&nodes[*id]))
    }

    pub fn leads_to(&self, next: &Self) -> bool {
        self.left == Some(next.arrived) && self.node != next.node
    }

    /// Nodes that pass a SYN on unchanged see the same tuple, so their order is that of their roles.
    fn rank(&self) -> (bool, Arrival) {
        let is_last_to_see_it = self.left != Some(self.arrived);
        (is_last_to_see_it, if is_last_to_see_it { Arrival::Bare } else { self.arrival })
    }
}

fn departure(report: &Report) -> Option<&Step> {
    let last = report.path.iter().rfind(|step| step.packet.is_request())?;
    (last.scope == Scope::Node && last.place == StepPlace::Sent).then_some(last)
}

/// Never empty if `parts` is not. A part that a revision has cut off from the others is left out.
pub fn order(parts: &[Part]) -> Vec<&Part> {
    let is_rewritten_to = |part: &Part| parts.iter().any(|it| it.leads_to(part) && it.arrived != part.arrived);
    // Of two that nothing leads to, the one that was revised last tells of the latest SYN.
    let head = parts.iter().min_by_key(|part| (is_rewritten_to(part), part.rank(), Reverse(part.heard_at)));
    let mut chain = Vec::from_iter(head);
    while let Some(last) = chain.last() {
        let unused = parts.iter().filter(|part| !chain.iter().any(|used| std::ptr::eq(*used, *part)));
        match unused.filter(|part| last.leads_to(part)).min_by_key(|part| part.rank()) {
            Some(next) => chain.push(next),
            None => break,
        }
    }
    chain
}
