//! kube-proxy's rules for every protocol, with the endpoints that they lead to.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io,
    sync::Arc,
};

use model::{
    facts::{
        ObjectName,
        rules::{Action, Backend, Chain, ProxyEntry, ProxyRules, Rule, TableId},
    },
    net::{Address, Family},
};
use rules::{
    kube_proxy::{from_iptables, service_in_chain, service_in_comment},
    save::summarize,
};
use smol_str::SmolStr;

use super::{Rulebook, kube_proxy::map_entry, published::Protocol};

/// A Service, and the name of one of its ports.
pub type PortName = (ObjectName, Option<SmolStr>);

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

impl Rulebook {
    /// `None` if kube-proxy has no rules of this family here.
    pub fn service_ports(&mut self, family: Family) -> io::Result<Option<ServicePorts>> {
        // A change of mode can leave an old set of rules behind.
        let in_use = |rules: &Arc<ProxyRules>| (rules.entries.is_empty(), rules.hooked.is_empty());
        let Some(rules) = self.proxies(family)?.into_iter().min_by_key(in_use) else { return Ok(None) };
        let backend = rules.backend;
        let mut entries: Vec<_> = rules.entries.iter().map(|entry| (Protocol::Tcp, entry.clone())).collect();
        if backend == Backend::Nftables {
            entries.extend(self.other_map_entries(family)?);
            let targets = self.targets_by_chain_name(family)?;
            return Ok(Some(ServicePorts { family, rules, entries, targets, health_checks: Vec::new() }));
        }
        for protocol in [Protocol::Udp, Protocol::Sctp] {
            let read = from_iptables(backend, |table, name| {
                let chain = self.chain(&TableId::new(backend, family, table).chain(name))?;
                Ok(chain.map(|chain| as_tcp(&chain, protocol).into()))
            })?;
            entries.extend(read.into_iter().flat_map(|rules| rules.entries).map(|entry| (protocol, entry)));
        }
        let accepts = self.chain(&TableId::new(backend, family, "filter").chain("KUBE-NODEPORTS"))?;
        let health_checks = accepts.iter().flat_map(|chain| &chain.rules).filter_map(health_check).collect();
        let targets = targets_by_jumps(&self.nat_table(backend, family)?);
        Ok(Some(ServicePorts { family, rules, entries, targets, health_checks }))
    }

    fn other_map_entries(&mut self, family: Family) -> io::Result<Vec<(Protocol, ProxyEntry)>> {
        let (table, mut entries) = (TableId::new(Backend::Nftables, family, "kube-proxy"), Vec::new());
        for map in ["service-nodeports", "service-ips", "no-endpoint-nodeports", "no-endpoint-services"] {
            for mut element in self.nft.elements(&table, map)?.into_iter().flatten() {
                let Some([number, ..]) = element.key.last_chunk_mut::<8>() else { continue };
                // The keys of all protocols have one layout, and `map_entry` reads those of TCP.
                let protocol = Protocol::from_number(std::mem::replace(number, Rule::TCP));
                entries.extend(protocol.filter(|protocol| *protocol != Protocol::Tcp).zip(map_entry(&element, family)));
            }
        }
        Ok(entries)
    }

    /// An endpoint's chain is named as its Service's is, followed by `__` and the address.
    fn targets_by_chain_name(&mut self, family: Family) -> io::Result<HashMap<PortName, BTreeSet<Address>>> {
        let table = TableId::new(Backend::Nftables, family, "kube-proxy");
        let found = self.nft.rules(&table, None, |chain, rule| match rule.action {
            Action::Dnat(target) => service_in_chain(chain.split("__").next()?).zip(target),
            _ => None,
        })?;
        let mut targets = HashMap::<_, BTreeSet<_>>::new();
        for (port, target) in found {
            targets.entry(port).or_default().insert(target);
        }
        Ok(targets)
    }

    /// In one request, since there are several chains for each Service.
    fn nat_table(&mut self, backend: Backend, family: Family) -> io::Result<HashMap<SmolStr, Vec<Rule>>> {
        if backend == Backend::IptablesLegacy {
            let dump = self.legacy.dump(family)?;
            let Some(nat) = dump.as_ref().and_then(|dump| dump.table("nat", family)) else { return Ok(HashMap::new()) };
            let rules = |texts: &[Box<str>]| texts.iter().map(|text| summarize(text, nat)).collect();
            return Ok(nat.chains.iter().map(|chain| (chain.name.clone(), rules(&chain.rules))).collect());
        }
        let mut chains = HashMap::<_, Vec<_>>::new();
        let table = TableId::new(backend, family, "nat");
        for (chain, rule) in self.nft.rules(&table, None, |chain, rule| Some((SmolStr::from(chain), rule)))? {
            chains.entry(chain).or_default().push(rule);
        }
        Ok(chains)
    }
}

/// The rules of every protocol have one shape, and `from_iptables` reads those of TCP.
fn as_tcp(chain: &Chain, protocol: Protocol) -> Chain {
    let rules = chain.rules.iter().filter(|rule| rule.protocol.is_none_or(|number| number == protocol as u8));
    Chain { rules: rules.map(|rule| Rule { protocol: None, ..rule.clone() }).collect(), ..Chain::default() }
}

fn health_check(rule: &Rule) -> Option<(u16, ObjectName)> {
    let comment = rule.comment.as_deref().filter(|comment| comment.ends_with(" health check node port"))?;
    Some((*rule.tcp_ports().first()?.start(), service_in_comment(comment)?.0))
}

/// In a large cluster only the first rule on a Service's way has a comment.
fn targets_by_jumps(nat: &HashMap<SmolStr, Vec<Rule>>) -> HashMap<PortName, BTreeSet<Address>> {
    let mut targets = HashMap::<_, BTreeSet<_>>::new();
    for first in ["KUBE-SERVICES", "KUBE-NODEPORTS"].into_iter().filter_map(|name| nat.get(name)).flatten() {
        let Some(port) = first.comment.as_deref().and_then(service_in_comment) else { continue };
        let (found, mut queue, mut seen) = (targets.entry(port).or_default(), vec![first], HashSet::new());
        while let Some(rule) = queue.pop() {
            match &rule.action {
                Action::Dnat(target) => found.extend(*target),
                Action::Jump(chain) if seen.insert(chain) => queue.extend(nat.get(chain).into_iter().flatten()),
                _ => {}
            }
        }
    }
    targets
}
