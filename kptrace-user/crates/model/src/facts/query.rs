//! Each question that a diagnosis may ask, and the type of its answer.

use std::{net::IpAddr, sync::Arc, time::Duration};

use ipnet::IpNet;
use smol_str::SmolStr;

use super::{
    Facts, ObjectName, Reading,
    cluster::*,
    counter::*,
    evaluation::*,
    hook_query::{Fate, HookQuery},
    ipvs::Balancing,
    kube_proxy::KubeProxyHealth,
    node::*,
    rules::*,
};
use crate::{
    event::CodeLocation,
    net::{Address, Family, Hook, Namespace, Protocol, SocketId},
    time::Moment,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Query {
    /// The network namespace that it is about. For the cluster and for the whole machine, the node's.
    pub namespace: Namespace,
    /// TCP, unless the answer [depends on it](Topic::depends_on_protocol).
    pub protocol: Protocol,
    pub topic: Topic,
}

/// A question that must be answered at or after some moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Need {
    pub query: Query,
    pub not_before: Moment,
}

/// An answer as it was at some time.
#[derive(Clone, Debug)]
pub struct Fact {
    pub query: Query,
    /// The answer was read at or after this moment.
    pub read_at: Moment,
    /// `None` if it could not be read. That is never evidence of absence.
    pub answer: Option<Answer>,
}

/// Declares each topic once: its method, name, subject and answer, and for how many seconds an answer
/// serves attempts that went well. A topic that can decide between causes has words for what it reads.
macro_rules! topics {
    ($($(#[$doc:meta])* $method:ident: $name:ident($subject:ty) -> $answer:ty, $seconds:literal s $(, $words:literal)?;)*) => {
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub enum Topic {
            $($name($subject),)*
        }

        #[derive(Clone, Debug, PartialEq)]
        pub enum Answer {
            $($name(Arc<$answer>),)*
        }

        impl Topic {
            fn max_age(&self) -> Duration {
                Duration::from_secs(match self {
                    $(Self::$name(_) => $seconds,)*
                })
            }

            /// `None` if the answer only adds detail to a cause.
            pub(super) fn words(&self) -> Option<&'static str> {
                match self {
                    $(Self::$name(_) => None$(.or(Some($words)))?,)*
                }
            }
        }

        impl<'a> Facts<'a> {
            $($(#[$doc])* pub fn $method(&self, subject: $subject) -> Reading<&'a $answer> {
                match self.ask(Topic::$name(subject)) {
                    Reading::Known(Answer::$name(answer)) => Reading::Known(answer),
                    Reading::Known(_) | Reading::Unreadable => Reading::Unreadable,
                    Reading::Pending => Reading::Pending,
                }
            })*
        }
    };
}

topics! {
    /// The devices and their addresses.
    links: Links(()) -> Vec<Link>, 2 s, "the devices";
    /// How another namespace is wired to the node; `None` inside if it is not.
    wiring: Wiring(Namespace) -> Option<Wiring>, 2 s, "a pod's network namespace";
    /// Every namespace that is wired to the node as a pod is.
    wired_pods: WiredPods(()) -> Vec<WiredPod>, 5 s, "the pods' addresses";
    listeners: Listeners(()) -> Vec<Listener>, 1 s, "the listening sockets";
    /// How many established connections go to a port of the node, translated or not.
    established: Established(u16) -> usize, 1 s;
    /// Whether a UDP socket of the node has a port, and no TCP socket listens on it.
    is_udp_only: IsUdpOnly(u16) -> bool, 1 s;
    owner: Owner(SocketId) -> Process, 60 s;
    /// By its path under `/proc/sys`; `None` inside if the kernel has no such setting.
    sysctl: Sysctl(String) -> Option<i64>, 1 s, "a sysctl";
    /// The routes of every table that cover an address, and the rules that choose a table.
    routing: Routing(IpAddr) -> Routing, 1 s, "the routes";
    /// By device index; `None` inside if the neighbour table has no entry.
    neighbour: Neighbour((u32, IpAddr)) -> Option<NeighbourState>, 1 s, "the neighbour table";
    /// The entries of the neighbour table that are INCOMPLETE or FAILED.
    unresolved_neighbours: UnresolvedNeighbours(Family) -> Vec<Neighbour>, 1 s, "the neighbour table";
    /// The tc filters and tcx programs of a device, by its index.
    classifiers: Classifiers(u32) -> Vec<Classifier>, 1 s, "the tc filters";
    /// The other ends that a tunnel's device knows, by its index.
    tunnel_peers: TunnelPeers(u32) -> Vec<IpAddr>, 5 s;
    xfrm_policies: XfrmPolicies(()) -> Vec<XfrmPolicy>, 1 s, "the IPsec policies";
    /// One of the `TcpExt` counters that `nstat` shows, by its name.
    tcp_counter: TcpCounter(SmolStr) -> u64, 1 s, "TCP's counters";
    /// What IPVS has for a destination.
    balancing: Balancing(Address) -> Balancing, 1 s, "IPVS's table";
    function: Function(CodeLocation) -> String, 3600 s, "the kernel's symbols";
    kube_proxy: KubeProxy(()) -> KubeProxyHealth, 1 s;

    /// `None` inside if there is no such chain.
    chain: Chain(ChainId) -> Option<Chain>, 5 s, "the rules";
    /// The rule that a trace has shown; `None` inside if it has been deleted.
    traced_rule: TracedRule(RuleId) -> Option<Finding>, 5 s;
    /// The same without its text.
    rule: Rule(RuleId) -> Option<Excerpt>, 5 s, "the rules";
    /// Only old recordings answer this: the text of those rules, by position.
    rule_text: RuleText(RuleId) -> Vec<(usize, String)>, 60 s;
    /// What kube-proxy's rules say about a destination; `None` inside if it has no rules here.
    proxy: Proxy(Address) -> Option<ProxyRules>, 5 s, "kube-proxy's rules";
    /// Whether any rule of kube-proxy's translates to this address.
    proxy_targets: ProxyTargets(Address) -> bool, 5 s, "kube-proxy's rules";
    /// The rules on the INPUT hook that name a port.
    input_rules: InputRules((Family, u16)) -> Vec<Excerpt>, 60 s;
    /// The backends that hold rules or a drop policy.
    backends: Backends(Family) -> Vec<Backend>, 60 s, "the rules";
    /// Which rules can have decided for a packet on one hook.
    evaluation: Evaluation(Box<HookQuery>) -> Evaluation, 60 s, "the rules";
    /// The same for the chains of devices and bridges, with the port by which the packet came into a bridge.
    link_evaluation: LinkEvaluation((Box<HookQuery>, Option<SmolStr>)) -> Evaluation, 60 s, "the rules";
    /// The network that kube-proxy's rules take for the pods', if they name one.
    pod_network: PodNetwork(Family) -> Option<IpNet>, 60 s;
    /// Every port that kube-proxy's rules have at this ClusterIP, and every NodePort of this number.
    proxy_ports: ProxyPorts(Address) -> Vec<OfferedPort>, 5 s;
    /// Only old recordings answer this. `None` stands for a device's ingress.
    hazards: Hazards((Family, Option<Hook>)) -> Vec<Hazard>, 60 s, "the native nftables rules";
    /// `None` inside if that rule has no counter, or does not drop or reject.
    counter: Counter(RulePlace) -> Option<Counter>, 0 s;
    /// The name under which this node has a backend's `iptables`.
    iptables: Iptables((Backend, Family)) -> String, 3600 s;

    /// The Services that a destination may belong to.
    services: Services(Address) -> ServiceLookup, 1 s, "the Services";
    /// The Services that use a number in any way.
    port_uses: PortUses(u16) -> Vec<PortUse>, 1 s;
    /// Every port of the Services that have this ClusterIP or load balancer.
    ports_at: PortsAt(IpAddr) -> Vec<OfferedPort>, 1 s, "the ports of a ClusterIP";
    /// The Pods that a Service's selector matches.
    selected_pods: SelectedPods(ObjectName) -> Vec<Pod>, 5 s;
    pod: Pod(ObjectName) -> Pod, 5 s;
    /// The Pod of this node that has an address behind a device. A device's index is not used again, so a name lasts.
    pod_at: PodAt((u32, IpAddr)) -> Option<ObjectName>, 3600 s;
    nodes: Nodes(()) -> Vec<Node>, 60 s, "the Nodes";
}

impl Topic {
    pub fn is_about_cluster(&self) -> bool {
        matches!(
            self,
            Self::Services(_)
                | Self::PortUses(_)
                | Self::PortsAt(_)
                | Self::SelectedPods(_)
                | Self::Pod(_)
                | Self::PodAt(_)
                | Self::Nodes(_)
        )
    }

    pub fn is_about_rules(&self) -> bool {
        use Topic::*;
        matches!(self, Chain(_) | TracedRule(_) | Rule(_) | RuleText(_) | InputRules(_) | Backends(_))
            || matches!(self, Proxy(_) | ProxyTargets(_) | ProxyPorts(_) | PodNetwork(_))
            || matches!(self, Evaluation(_) | LinkEvaluation(_) | Hazards(_))
    }

    pub fn is_about_translation(&self) -> bool {
        matches!(self, Self::Evaluation(query) if query.fate == Fate::Passed)
    }

    pub(super) fn depends_on_protocol(&self) -> bool {
        use Topic::*;
        matches!(self, Listeners(_) | Balancing(_) | Proxy(_) | InputRules(_) | Services(_))
    }

    pub(super) fn is_same_in_every_namespace(&self) -> bool {
        self.is_about_cluster() || self.never_changes() || matches!(self, Self::Wiring(_) | Self::KubeProxy(_))
    }

    /// How long `last` serves attempts that went well.
    pub(super) fn max_age_of(&self, last: Option<&Answer>) -> Duration {
        match (self, last) {
            (_, Some(Answer::PodAt(name))) if name.is_some() => self.max_age(),
            // The kubelet tells a Pod's address only after its containers have started.
            (Self::PodAt(_), _) => Duration::from_secs(10),
            _ => self.max_age(),
        }
    }

    pub(super) fn never_changes(&self) -> bool {
        matches!(self, Self::Function(_) | Self::Iptables(_) | Self::Owner(_))
    }
}

impl Answer {
    /// When it became so, where its source knows.
    pub(super) fn changed_at(&self) -> Option<Moment> {
        match self {
            Self::Services(lookup) => lookup.changed_at(),
            _ => None,
        }
    }
}
