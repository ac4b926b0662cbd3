//! What a diagnosis may ask about the node and the cluster, and the answers it has so far.
//!
//! A diagnosis does no I/O. It asks [`Facts`]; a question with no recent enough answer is noted,
//! someone else looks it up, and the diagnosis runs again. So a fact is read only when it is
//! needed, and a recording holds exactly the facts that were used.

pub mod cluster;
pub mod counter;
pub mod ebpf_proxy;
pub mod evaluation;
pub mod hook_query;
pub mod ipvs;
pub mod node;
pub mod rules;
mod store;

use std::{net::IpAddr, sync::Arc, time::Duration};

use smol_str::SmolStr;

use self::{cluster::*, counter::*, evaluation::*, hook_query::HookQuery, ipvs::Balancing, node::*, rules::*};
use crate::{
    event::CodeLocation,
    net::{Address, Family, Hook, Namespace, SocketId},
    time::Moment,
};

pub use store::{Facts, Need, Store};

/// An answer as it was at some time.
#[derive(Clone, Debug)]
pub struct Fact {
    pub query: Query,
    /// The answer was read at or after this moment.
    pub read_at: Moment,
    /// `None` if it could not be read. That is never evidence of absence.
    pub answer: Option<Answer>,
}

/// Declares each question once: its name, subject and answer, and for how many seconds an answer
/// serves attempts that went well. A failure is always explained from answers read after it.
macro_rules! questions {
    ($($(#[$doc:meta])* $method:ident: $name:ident($subject:ty) -> $answer:ty, $seconds:literal s;)*) => {
        #[derive(Clone, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
        #[strum(serialize_all = "kebab-case")]
        pub enum Query {
            $($name($subject),)*
        }

        #[derive(Clone, Debug)]
        pub enum Answer {
            $($name(Arc<$answer>),)*
        }

        impl Query {
            fn max_age(&self) -> Duration {
                Duration::from_secs(match self {
                    $(Self::$name(_) => $seconds,)*
                })
            }
        }

        impl<'a> Facts<'a> {
            $($(#[$doc])* pub fn $method(&self, subject: $subject) -> Option<&'a $answer> {
                match self.ask(Query::$name(subject))? {
                    Answer::$name(answer) => Some(answer),
                    _ => None,
                }
            })*
        }
    };
}

questions! {
    /// The node's devices and their addresses.
    links: Links(()) -> Vec<Link>, 2 s;
    /// How another namespace is wired to the node; `None` inside if it is not.
    wiring: Wiring(Namespace) -> Option<Wiring>, 2 s;
    listeners: Listeners(Namespace) -> Vec<Listener>, 1 s;
    /// How many established connections go to a port of the node, translated or not.
    established: Established(u16) -> usize, 1 s;
    /// Whether a UDP socket of the node has a port, and no TCP socket listens on it.
    is_udp_only: IsUdpOnly(u16) -> bool, 1 s;
    owner: Owner(SocketId) -> Process, 60 s;
    /// By its path under `/proc/sys`.
    sysctl: Sysctl(String) -> i64, 1 s;
    /// The routes of every table that cover an address, and the rules that choose a table.
    routing: Routing(IpAddr) -> Routing, 1 s;
    /// By device index; `None` inside if the neighbour table has no entry.
    neighbour: Neighbour((u32, IpAddr)) -> Option<NeighbourState>, 1 s;
    /// The entries of the neighbour table that are INCOMPLETE or FAILED.
    unresolved_neighbours: UnresolvedNeighbours(Family) -> Vec<Neighbour>, 1 s;
    /// The tc filters and tcx programs of a device, by its index.
    classifiers: Classifiers(u32) -> Vec<Classifier>, 1 s;
    /// What IPVS has for a destination.
    balancing: Balancing(Address) -> Balancing, 1 s;
    function: Function(CodeLocation) -> String, 3600 s;
    kube_proxy: KubeProxy(()) -> KubeProxyHealth, 1 s;

    /// `None` inside if there is no such chain.
    chain: Chain(ChainId) -> Option<Chain>, 5 s;
    /// One rule among its neighbours; `None` inside if it has been deleted.
    rule: Rule(RuleId) -> Option<Excerpt>, 5 s;
    /// The same rules as the node's own tools print them, by position.
    rule_text: RuleText(RuleId) -> Vec<(usize, String)>, 60 s;
    /// What kube-proxy's rules say about a destination; `None` inside if it has no rules here.
    proxy: Proxy(Address) -> Option<ProxyRules>, 5 s;
    /// Whether any rule of kube-proxy's translates to this address.
    proxy_targets: ProxyTargets(Address) -> bool, 5 s;
    /// The rules on the INPUT hook that name a TCP port.
    input_rules: InputRules((Family, u16)) -> Vec<Excerpt>, 60 s;
    /// The backends that hold rules or a drop policy.
    backends: Backends(Family) -> Vec<Backend>, 60 s;
    /// Which iptables rules can have decided for a packet on one hook.
    evaluation: Evaluation(Box<HookQuery>) -> Evaluation, 60 s;
    /// The native nftables rules that could, on a hook or with `None` at a device's ingress.
    hazards: Hazards((Family, Option<Hook>)) -> Vec<Hazard>, 60 s;
    /// `None` inside if that rule has no counter, or does not drop or reject.
    counter: Counter(RulePlace) -> Option<Counter>, 0 s;
    /// The name under which this node has a backend's `iptables`.
    iptables: Iptables((Backend, Family)) -> String, 3600 s;

    /// The Services that a destination may belong to.
    services: Services(Address) -> ServiceLookup, 1 s;
    /// The Services that use a number in any way.
    port_uses: PortUses(u16) -> Vec<PortUse>, 1 s;
    /// The Pods that a Service's selector matches.
    selected_pods: SelectedPods(ObjectName) -> Vec<Pod>, 5 s;
    pod: Pod(ObjectName) -> Pod, 5 s;
}

/// A Kubernetes object's namespace and name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectName {
    pub namespace: SmolStr,
    pub name: SmolStr,
}

impl std::fmt::Display for ObjectName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl std::str::FromStr for ObjectName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('/') {
            Some((namespace, name)) if !namespace.is_empty() && !name.is_empty() && !name.contains(['/', ':', ' ']) => {
                Ok(Self { namespace: namespace.into(), name: name.into() })
            }
            _ => Err("expected NAMESPACE/NAME, such as kube-system/kube-dns"),
        }
    }
}
