//! A `fact` line.

mod cluster;
mod evaluation;
mod node;
mod rules;

use std::net::IpAddr;

use ipnet::IpNet;
use model::{facts, net};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use self::{cluster::*, evaluation::*, node::*, rules::*};
use super::events::CodeLocation;
use crate::{
    Frozen,
    frozen::Shared,
    net::{Address, Backend, Family, Hook, Moment, Namespace, ObjectName, Process, SocketId},
};

pub use self::rules::TableId;

#[derive(Serialize, Deserialize)]
pub struct Fact {
    query: Topic,
    /// Left out for the node's own, and where the query names it.
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<Namespace>,
    read_at: Moment,
    answer: Option<Answer>,
}

impl Fact {
    pub fn from_model(fact: &facts::Fact, node: net::Namespace) -> Self {
        let inside = Namespace::from_model(&fact.query.namespace);
        let (query, namespace) = match Topic::from_model(&fact.query.topic) {
            Topic::Listeners(_) => (Topic::Listeners(ListenersOf(inside)), None),
            topic => (topic, (fact.query.namespace != node).then_some(inside)),
        };
        Self { query, namespace, read_at: Frozen::from_model(&fact.read_at), answer: Frozen::from_model(&fact.answer) }
    }

    pub fn into_model(self, node: net::Namespace, protocol: net::Protocol) -> facts::Fact {
        let namespace = match self.query {
            Topic::Listeners(ListenersOf(namespace)) => namespace.into_model(),
            _ => self.namespace.into_model().unwrap_or(node),
        };
        let query = facts::Query { namespace, protocol, topic: self.query.into_model() };
        facts::Fact { query, read_at: self.read_at.into_model(), answer: self.answer.into_model() }
    }
}

/// This one query holds its namespace, which [`Fact`] fills in and takes out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListenersOf(Namespace);

impl Frozen for ListenersOf {
    type Model = ();

    fn from_model((): &()) -> Self {
        Self(Namespace(0))
    }

    fn into_model(self) {}
}

frozen! {
    enum Topic = facts::Topic {
        Links(()),
        Wiring(Namespace),
        Listeners(ListenersOf),
        Established(u16),
        IsUdpOnly(u16),
        Owner(SocketId),
        Sysctl(String),
        Routing(IpAddr),
        Neighbour((u32, IpAddr)),
        UnresolvedNeighbours(Family),
        Classifiers(u32),
        Balancing(Address),
        Function(CodeLocation),
        KubeProxy(()),
        Chain(ChainId),
        TracedRule(RuleId),
        Rule(RuleId),
        RuleText(RuleId),
        Proxy(Address),
        ProxyTargets(Address),
        InputRules((Family, u16)),
        Backends(Family),
        Evaluation(Box<HookQuery>),
        LinkEvaluation((Box<HookQuery>, Option<SmolStr>)),
        PodNetwork(Family),
        ProxyPorts(Address),
        PortsAt(IpAddr),
        TunnelPeers(u32),
        WiredPods(()),
        XfrmPolicies(()),
        TcpCounter(SmolStr),
        Nodes(()),
        Hazards((Family, Option<Hook>)),
        Counter(RulePlace),
        Iptables((Backend, Family)),
        Services(Address),
        PortUses(u16),
        SelectedPods(ObjectName),
        Pod(ObjectName),
        PodAt((u32, IpAddr)),
    }

    enum Answer = facts::Answer {
        Links(Shared<Vec<Link>>),
        Wiring(Shared<Option<Wiring>>),
        Listeners(Shared<Vec<Listener>>),
        Established(Shared<usize>),
        IsUdpOnly(Shared<bool>),
        Owner(Shared<Process>),
        Sysctl(Shared<Option<i64>>),
        Routing(Shared<Routing>),
        Neighbour(Shared<Option<NeighbourState>>),
        UnresolvedNeighbours(Shared<Vec<Neighbour>>),
        Classifiers(Shared<Vec<Classifier>>),
        Balancing(Shared<Balancing>),
        Function(Shared<String>),
        KubeProxy(Shared<KubeProxyHealth>),
        Chain(Shared<Option<Chain>>),
        TracedRule(Shared<Option<Finding>>),
        Rule(Shared<Option<Excerpt>>),
        RuleText(Shared<Vec<(usize, String)>>),
        Proxy(Shared<Option<ProxyRules>>),
        ProxyTargets(Shared<bool>),
        InputRules(Shared<Vec<Excerpt>>),
        Backends(Shared<Vec<Backend>>),
        Evaluation(Shared<Evaluation>),
        LinkEvaluation(Shared<Evaluation>),
        PodNetwork(Shared<Option<IpNet>>),
        ProxyPorts(Shared<Vec<OfferedPort>>),
        PortsAt(Shared<Vec<OfferedPort>>),
        TunnelPeers(Shared<Vec<IpAddr>>),
        WiredPods(Shared<Vec<WiredPod>>),
        XfrmPolicies(Shared<Vec<XfrmPolicy>>),
        TcpCounter(Shared<u64>),
        Nodes(Shared<Vec<Node>>),
        Hazards(Shared<Vec<Hazard>>),
        Counter(Shared<Option<Counter>>),
        Iptables(Shared<String>),
        Services(Shared<ServiceLookup>),
        PortUses(Shared<Vec<PortUse>>),
        SelectedPods(Shared<Vec<Pod>>),
        Pod(Shared<Pod>),
        PodAt(Shared<Option<ObjectName>>),
    }
}
