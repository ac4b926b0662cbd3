//! Questions about kube-proxy's rules, in whichever backend holds them.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io,
    sync::Arc,
};

use ipnet::IpNet;
use model::{
    facts::{
        ObjectName,
        cluster::OfferedPort,
        ipvs,
        rules::{Backend, ProxyEntry, ProxyRules},
    },
    net::{Address, Family, Protocol},
};
pub use rules::owner::kube_proxy::PortName;
use rules::{
    Ruleset, Table,
    owner::kube_proxy::{self, Proxy},
};

use super::{Rulebook, Tables, is_same, legacy, nft};
use crate::node::links;

/// What kube-proxy has written for one family.
pub struct ServicePorts {
    pub family: Family,
    /// Its entries are those for TCP alone.
    pub rules: Arc<ProxyRules>,
    pub entries: Vec<(Protocol, ProxyEntry)>,
    /// Where each port's traffic is translated to.
    pub targets: HashMap<PortName, BTreeSet<Address>>,
    /// The health-check NodePorts that it accepts. Only iptables mode has such rules.
    pub health_checks: Vec<(u16, ObjectName)>,
}

/// What takes a pass over all Services, kept for as long as the tables are the same.
#[derive(Default)]
pub(super) struct Proxies(HashMap<Family, Derived>);

#[derive(Default)]
struct Derived {
    tables: Vec<Arc<Table>>,
    rules: HashMap<Protocol, Vec<Arc<ProxyRules>>>,
    targets: Option<HashSet<Address>>,
}

impl Rulebook {
    /// The rules that serve a destination, with its entries alone.
    pub fn proxy(&mut self, protocol: Protocol, destination: Address) -> io::Result<Option<ProxyRules>> {
        Ok(kube_proxy::serving(&self.proxies(protocol, destination.family())?, destination))
    }

    /// One for each backend that has any.
    pub fn proxies(&mut self, protocol: Protocol, family: Family) -> io::Result<Vec<Arc<ProxyRules>>> {
        self.derive(family, |rules, derived| {
            derived
                .rules
                .entry(protocol)
                .or_insert_with(|| Proxy::all(rules, family).map(|proxy| proxy.rules(protocol).into()).collect())
                .clone()
        })
    }

    pub fn is_proxy_target(&mut self, address: Address) -> io::Result<bool> {
        self.derive(address.family(), |rules, derived| {
            let all = || Proxy::all(rules, address.family()).flat_map(Proxy::all_targets).collect();
            derived.targets.get_or_insert_with(all).contains(&address)
        })
    }

    fn derive<T>(&mut self, family: Family, work: impl Fn(&Ruleset, &mut Derived) -> T) -> io::Result<T> {
        let mut derived = self.proxies.0.remove(&family).unwrap_or_default();
        let result = self.read(family, Tables::All, |rules| {
            if !is_same(&derived.tables, &rules.tables) {
                derived = Derived { tables: rules.tables.clone(), ..Derived::default() };
            }
            work(rules, &mut derived)
        })?;
        self.proxies.0.insert(family, derived);
        Ok(result)
    }

    pub fn proxy_ports(&mut self, address: Address) -> io::Result<Vec<OfferedPort>> {
        let family = address.family();
        self.read(family, Tables::All, |rules| {
            Proxy::all(rules, family).flat_map(|proxy| proxy.ports_near(address)).collect()
        })
    }

    pub fn pod_network(&mut self, family: Family) -> io::Result<Option<IpNet>> {
        self.read(family, Tables::All, |rules| Proxy::all(rules, family).find_map(Proxy::pod_network))
    }

    /// The backend that kube-proxy writes to, or `ipvs`. This reads no rule.
    pub fn proxy_mode(&mut self) -> Option<String> {
        let has_ipvs_services =
            std::fs::read_to_string("/proc/thread-self/net/ip_vs").is_ok_and(|table| table.contains("\nTCP "));
        // Others use IPVS too, as kube-vip does beside a kube-proxy in another mode.
        if has_ipvs_services && links::read(&mut self.socket).is_ok_and(|links| ipvs::is_proxy_mode(&links)) {
            return Some("ipvs".into());
        }
        let is_in_use = |backend: &Backend| {
            nft::has_chain(&mut self.socket, &kube_proxy::telltale_chain(*backend, Family::Ipv4)).unwrap_or(false)
        };
        let in_nftables = [Backend::Nftables, Backend::IptablesNft].into_iter().find(is_in_use);
        // Reading a large legacy table takes long, so that there is a nat table must do.
        in_nftables.or(legacy::has_nat_table().then_some(Backend::IptablesLegacy)).map(|backend| backend.to_string())
    }

    /// `None` if kube-proxy has no rules of this family here.
    pub fn service_ports(&mut self, family: Family) -> io::Result<Option<ServicePorts>> {
        self.read(family, Tables::All, |rules| {
            // A change of mode can leave an old set of rules behind.
            let all = Proxy::all(rules, family).map(|proxy| (proxy, proxy.rules(Protocol::Tcp)));
            let (proxy, rules) = all.min_by_key(|(_, rules)| (rules.entries.is_empty(), rules.hooked.is_empty()))?;
            let entries =
                proxy.entries().into_iter().filter_map(|it| Some((Protocol::from_number(it.protocol)?, it.port)));
            let (targets, health_checks) = (proxy.targets(), proxy.health_checks());
            Some(ServicePorts { family, rules: rules.into(), entries: entries.collect(), targets, health_checks })
        })
    }
}
