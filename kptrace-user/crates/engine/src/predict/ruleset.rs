//! All the rules that a SYN of one family meets.

use std::{collections::HashMap, sync::Arc};

use model::{
    facts::{
        evaluation::Hazard,
        rules::{Backend, ProxyRules},
    },
    net::{Address, Family, Hook},
};
use rules::save::Dump;

use super::Doubt;

#[derive(Default)]
pub struct Ruleset {
    /// One for each iptables backend that has tables.
    pub dumps: Vec<Arc<Dump>>,
    /// kube-proxy's rules, in each backend that has any.
    pub proxies: Vec<Arc<ProxyRules>>,
    /// Where kube-proxy's nftables rules send each NodePort.
    pub native_endpoints: HashMap<u16, Vec<Option<Address>>>,
    /// Other native rules, by hook; `None` stands for ingress.
    pub hazards: Vec<(Option<Hook>, Hazard)>,
    /// The name under which the node has each backend's `iptables`.
    pub programs: HashMap<Backend, String>,
}

impl Ruleset {
    pub fn saved(dump: &Arc<Dump>, family: Family) -> Result<Self, Doubt> {
        let table = dump.tables.iter().find(|table| table.may_be(family)).ok_or(Doubt::NoRules(family))?;
        let chain = |table: &str, name: &str| Ok(dump.summary(table, name, family).map(Arc::new));
        let proxy =
            rules::kube_proxy::from_iptables(table.backend.unwrap_or(Backend::IptablesNft), chain).ok().flatten();
        Ok(Self { dumps: vec![dump.clone()], proxies: Vec::from_iter(proxy.map(Arc::new)), ..Self::default() })
    }

    pub fn dumps(&self) -> Vec<&Dump> {
        self.dumps.iter().map(Arc::as_ref).collect()
    }

    /// A saved dump came from whichever backend the node's plain `iptables` has.
    pub fn program(&self, backend: Backend, family: Family) -> &str {
        self.programs
            .get(&backend)
            .map_or(if family == Family::Ipv4 { "iptables" } else { "ip6tables" }, String::as_str)
    }
}
