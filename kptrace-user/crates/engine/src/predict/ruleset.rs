//! All the rules that a SYN of one family meets.

use std::{collections::HashMap, sync::Arc};

use model::{
    facts::rules::{Backend, ProxyRules},
    net::{Family, Protocol},
};
use rules::{Ruleset, owner::kube_proxy::Proxy};

use super::Doubt;

pub struct NodeRules {
    pub all: Arc<Ruleset>,
    /// kube-proxy's rules, in each backend that has any.
    pub proxies: Vec<Arc<ProxyRules>>,
    /// The name under which the node has each backend's `iptables`.
    pub programs: HashMap<Backend, String>,
}

impl NodeRules {
    pub fn new(all: Arc<Ruleset>, protocol: Protocol, family: Family, programs: HashMap<Backend, String>) -> Self {
        Self { proxies: Proxy::all(&all, family).map(|proxy| proxy.rules(protocol).into()).collect(), all, programs }
    }

    pub fn saved(all: &Arc<Ruleset>, protocol: Protocol, family: Family) -> Result<Self, Doubt> {
        all.tables_for(family).next().ok_or(Doubt::NoRules(family))?;
        Ok(Self::new(all.clone(), protocol, family, HashMap::new()))
    }

    /// A saved dump came from whichever backend the node's plain `iptables` has.
    pub fn program(&self, backend: Backend, family: Family) -> &str {
        self.programs
            .get(&backend)
            .map_or(if family == Family::Ipv4 { "iptables" } else { "ip6tables" }, String::as_str)
    }
}
