//! The programs that keep rules on a node. Each has a file that knows its chains, what a drop there means, and
//! how to let traffic pass in that program's own language. Nothing else knows a chain's name.

mod calico;
mod docker;
mod ebtables;
pub mod firewalld;
pub mod kube_proxy;
mod meshes;
mod others;
mod policy_agents;
pub mod raw;
mod traffic;
mod ufw;

use std::net::IpAddr;

use model::{
    facts::rules::{Chain, ChainId, Excerpt, Rule},
    net::{Family, Hook},
};
use smol_str::SmolStr;

pub use self::{
    docker::published_ports,
    policy_agents::{Program, program},
    traffic::{Connection, Opening, Traffic, Tunnel},
};

pub struct Owner {
    pub name: &'static str,
    /// How the names of its tables or chains start.
    prefixes: &'static [&'static str],
    /// What a port is that its DNAT rules take.
    pub publishes: Option<&'static str>,
    pub enforces_policies: bool,
    /// Whether it keeps a rule that its chain's name does not show to be its own, such as a policy.
    claims: fn(&Stop) -> bool,
    /// Whether a rule is its way to stop all that no other rule allows.
    is_default: fn(&Stop) -> bool,
    meaning: fn(&Stop) -> Option<Meaning>,
    /// `None` if a plain rule is the way.
    allow: fn(&Stop, &Traffic) -> Option<Opening>,
}

impl Owner {
    const fn new(name: &'static str, prefixes: &'static [&'static str]) -> Self {
        let (publishes, enforces_policies) = (None, false);
        Self {
            name,
            prefixes,
            publishes,
            enforces_policies,
            claims: |_| false,
            is_default: |_| false,
            meaning: |_| None,
            allow: |_, _| None,
        }
    }

    pub fn of(chain: &ChainId) -> Option<&'static Self> {
        let is_theirs = |owner: &&&Self| {
            owner.prefixes.iter().any(|prefix| chain.table.name.starts_with(prefix) || chain.name.starts_with(prefix))
        };
        ALL.iter().find(is_theirs).copied()
    }
}

/// Some have names that start as kube-proxy's do, so it comes last.
static ALL: [&Owner; 19] = [
    &ufw::OWNER,
    &firewalld::OWNER,
    &docker::OWNER,
    &calico::OWNER,
    &policy_agents::KUBE_ROUTER,
    &policy_agents::WEAVE,
    &policy_agents::AZURE,
    &others::TAILSCALE,
    &others::HOST_PORT,
    &others::FAIL2BAN,
    &others::LIBVIRT,
    &others::PODMAN,
    &others::CILIUM,
    &meshes::ISTIO,
    &meshes::LINKERD,
    &meshes::CONSUL,
    &meshes::KUMA,
    &ebtables::OWNER,
    &kube_proxy::OWNER,
];

/// What a drop says, beyond that a rule matched.
#[derive(Debug, PartialEq)]
pub enum Meaning {
    NetworkPolicy,
    /// The rule is there for a reason, so an accept before it is no fix.
    Guard {
        reason: &'static str,
        advice: &'static str,
    },
}

/// A rule or policy that stops a packet, and what can be seen around it.
#[derive(Clone, Copy)]
pub struct Stop<'a> {
    pub chain: &'a ChainId,
    /// The chains that lead to it, from the base chain on.
    pub trail: &'a [SmolStr],
    pub excerpt: Option<&'a Excerpt>,
    pub is_policy: bool,
    pub family: Family,
    pub hook: Option<Hook>,
    pub source: Option<IpAddr>,
    pub input: Option<&'a str>,
    pub output: Option<&'a str>,
    pub node: &'a dyn Node,
}

/// What an owner may ask about the rest of the node.
pub trait Node {
    /// `None` if it does not exist or is not known.
    fn chain(&self, id: ChainId) -> Option<&Chain>;

    /// The name under which the node has the `iptables` for a chain.
    fn iptables(&self, chain: &ChainId) -> String;
}

impl<'a> Stop<'a> {
    pub fn owner(&self) -> Option<&'static Owner> {
        Owner::of(self.chain).or_else(|| ALL.iter().find(|owner| (owner.claims)(self)).copied())
    }

    pub fn meaning(&self) -> Option<Meaning> {
        (self.owner()?.meaning)(self)
    }

    /// Whether it stops all that no rule allows, and so is not about this traffic in particular.
    pub fn is_default(&self) -> bool {
        self.is_end_of_base_chain() || self.owner().is_some_and(|owner| (owner.is_default)(self))
    }

    pub fn allow(&self, traffic: &Traffic) -> Opening {
        let by_owner = self.owner().and_then(|owner| (owner.allow)(self, traffic));
        by_owner.or_else(|| docker::allow_past_policy(self, traffic)).unwrap_or_else(|| raw::allow(self, traffic))
    }

    fn rule(&self) -> Option<&'a Rule> {
        self.excerpt?.rule()
    }

    fn comment(&self) -> &'a str {
        self.rule().and_then(|rule| rule.comment.as_deref()).unwrap_or_default()
    }

    fn is_unconditional(&self) -> bool {
        self.rule().is_some_and(|rule| rule.is_unconditional)
    }

    fn is_in_base_chain(&self) -> bool {
        self.trail.first() == Some(&self.chain.name)
    }

    fn is_end_of_base_chain(&self) -> bool {
        let is_last =
            |excerpt: &Excerpt| excerpt.position > 1 && excerpt.rules.iter().all(|(at, _)| *at <= excerpt.position);
        self.is_policy || self.is_in_base_chain() && self.is_unconditional() && self.excerpt.is_some_and(is_last)
    }

    fn base_chain(&self) -> ChainId {
        self.chain.table.chain(self.trail.first().unwrap_or(&self.chain.name))
    }

    /// The chains that the base chain jumps to, in order.
    fn base_jumps(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.node.chain(self.base_chain()).into_iter().flat_map(|chain| &chain.rules).filter_map(Rule::target)
    }

    /// The rules just before it, the nearest first.
    fn earlier_rules(&self) -> impl Iterator<Item = &'a Rule> + use<'a> {
        let earlier = |excerpt: &'a Excerpt| excerpt.rules.iter().rev().filter(move |(at, _)| *at < excerpt.position);
        self.excerpt.into_iter().flat_map(earlier).map(|(_, rule)| rule)
    }
}
