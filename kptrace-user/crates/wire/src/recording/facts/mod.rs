//! A `fact` line.

mod cluster;
mod evaluation;
mod node;
mod rules;

use std::net::IpAddr;

use model::facts;

pub use self::rules::TableId;
use self::{cluster::*, evaluation::*, node::*, rules::*};
use super::events::CodeLocation;
use crate::{
    frozen::Shared,
    net::{Address, Backend, Family, Hook, Moment, Namespace, ObjectName, Process, SocketId},
};

frozen! {
    struct Fact = facts::Fact {
        query: Query,
        read_at: Moment,
        answer: Option<Answer>,
    }

    enum Query = facts::Query {
        Links(()),
        Wiring(Namespace),
        Listeners(Namespace),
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
        Rule(RuleId),
        RuleText(RuleId),
        Proxy(Address),
        ProxyTargets(Address),
        InputRules((Family, u16)),
        Backends(Family),
        Evaluation(Box<HookQuery>),
        Hazards((Family, Option<Hook>)),
        Counter(RulePlace),
        Iptables((Backend, Family)),
        Services(Address),
        PortUses(u16),
        SelectedPods(ObjectName),
        Pod(ObjectName),
    }

    enum Answer = facts::Answer {
        Links(Shared<Vec<Link>>),
        Wiring(Shared<Option<Wiring>>),
        Listeners(Shared<Vec<Listener>>),
        Established(Shared<usize>),
        IsUdpOnly(Shared<bool>),
        Owner(Shared<Process>),
        Sysctl(Shared<i64>),
        Routing(Shared<Routing>),
        Neighbour(Shared<Option<NeighbourState>>),
        UnresolvedNeighbours(Shared<Vec<Neighbour>>),
        Classifiers(Shared<Vec<Classifier>>),
        Balancing(Shared<Balancing>),
        Function(Shared<String>),
        KubeProxy(Shared<KubeProxyHealth>),
        Chain(Shared<Option<Chain>>),
        Rule(Shared<Option<Excerpt>>),
        RuleText(Shared<Vec<(usize, String)>>),
        Proxy(Shared<Option<ProxyRules>>),
        ProxyTargets(Shared<bool>),
        InputRules(Shared<Vec<Excerpt>>),
        Backends(Shared<Vec<Backend>>),
        Evaluation(Shared<Evaluation>),
        Hazards(Shared<Vec<Hazard>>),
        Counter(Shared<Option<Counter>>),
        Iptables(Shared<String>),
        Services(Shared<ServiceLookup>),
        PortUses(Shared<Vec<PortUse>>),
        SelectedPods(Shared<Vec<Pod>>),
        Pod(Shared<Pod>),
    }
}
