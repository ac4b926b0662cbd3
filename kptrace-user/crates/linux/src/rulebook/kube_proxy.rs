//! Reads kube-proxy's rules from whichever backend holds them.

use std::{collections::HashSet, io, sync::Arc};

use model::{
    facts::{
        ipvs,
        rules::{Action, Backend, ProxyEntry, ProxyRules, Rule, TableId, Treatment},
    },
    net::{Address, Family},
};
use rules::{
    kube_proxy::{NAT_HOOKS, from_iptables, service_in_chain, service_in_comment},
    save::summarize,
};

use super::{Rulebook, legacy, nft::Element};
use crate::{netlink::Socket, node::links};

const BACKENDS: [Backend; 3] = [Backend::Nftables, Backend::IptablesNft, Backend::IptablesLegacy];

impl Rulebook {
    /// The rules that serve a destination, with its entries alone.
    pub fn proxy(&mut self, destination: Address) -> io::Result<Option<ProxyRules>> {
        Ok(rules::kube_proxy::serving(&self.proxies(destination.family())?, destination))
    }

    /// One for each backend that has any.
    pub fn proxies(&mut self, family: Family) -> io::Result<Vec<Arc<ProxyRules>>> {
        let mut found = Vec::new();
        for backend in BACKENDS {
            if !self.proxies.contains_key(&(backend, family)) {
                let rules = if backend == Backend::Nftables {
                    self.in_nftables(family)
                } else {
                    self.in_iptables(backend, family)
                };
                // Another backend's tool may be missing where it holds nothing of kube-proxy's.
                let rules = rules.or_else(|error| if found.is_empty() { Err(error) } else { Ok(None) })?;
                self.proxies.insert((backend, family), rules.map(Arc::new));
            }
            found.extend(self.proxies[&(backend, family)].clone());
        }
        Ok(found)
    }

    /// The backend that kube-proxy writes to, or `ipvs`. This reads no more than a few short chains.
    pub fn proxy_mode(&mut self) -> Option<String> {
        let mut has = |backend, table, chain| {
            self.nft.chain(&TableId::new(backend, Family::Ipv4, table).chain(chain)).is_ok_and(|found| found.is_some())
        };
        let has_ipvs_services =
            std::fs::read_to_string("/proc/thread-self/net/ip_vs").is_ok_and(|table| table.contains("\nTCP "));
        // Others use IPVS too, as kube-vip does beside a kube-proxy in another mode.
        let has_ipvs_device = || links::read(&mut Socket::new()).is_ok_and(|links| ipvs::is_proxy_mode(&links));
        if has_ipvs_services && has_ipvs_device() {
            Some("ipvs".into())
        } else if has(Backend::Nftables, "kube-proxy", "services") {
            Some(Backend::Nftables.to_string())
        } else if has(Backend::IptablesNft, "nat", "KUBE-POSTROUTING") {
            Some(Backend::IptablesNft.to_string())
        } else {
            // Listing legacy rules can take seconds, so their nat table alone must do.
            legacy::tables(Family::Ipv4).contains(&"nat".into()).then(|| Backend::IptablesLegacy.to_string())
        }
    }

    pub fn is_proxy_target(&mut self, address: Address) -> io::Result<bool> {
        let family = address.family();
        for backend in self.proxies(family)?.iter().map(|rules| rules.backend) {
            if !self.targets.contains_key(&(backend, family)) {
                let targets = self.read_targets(backend, family)?;
                self.targets.insert((backend, family), targets);
            }
            if self.targets[&(backend, family)].contains(&address) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn read_targets(&mut self, backend: Backend, family: Family) -> io::Result<HashSet<Address>> {
        let target = |chain: &str, rule: &Rule| match rule.action {
            Action::Dnat(target) if backend == Backend::Nftables || chain.starts_with("KUBE-SEP-") => target,
            _ => None,
        };
        if backend == Backend::IptablesLegacy {
            let dump = self.legacy.dump(family)?;
            let Some(nat) = dump.as_ref().and_then(|dump| dump.table("nat", family)) else { return Ok(HashSet::new()) };
            let rules = nat.chains.iter().flat_map(|chain| chain.rules.iter().map(move |text| (&chain.name, text)));
            return Ok(rules.filter_map(|(chain, text)| target(chain, &summarize(text, nat))).collect());
        }
        let table = TableId::new(backend, family, if backend == Backend::Nftables { "kube-proxy" } else { "nat" });
        Ok(self.nft.rules(&table, None, |chain, rule| target(chain, &rule))?.into_iter().collect())
    }

    fn in_iptables(&mut self, backend: Backend, family: Family) -> io::Result<Option<ProxyRules>> {
        from_iptables(backend, |table, chain| self.chain(&TableId::new(backend, family, table).chain(chain)))
    }

    fn in_nftables(&mut self, family: Family) -> io::Result<Option<ProxyRules>> {
        let table = TableId::new(Backend::Nftables, family, "kube-proxy");
        let Some(services) = self.chain(&table.chain("services"))? else { return Ok(None) };
        let mut rules = ProxyRules {
            backend: Backend::Nftables,
            hooked: Vec::new(),
            node_port_addresses: None,
            excluded_addresses: None,
            entries: Vec::new(),
        };
        for hook in NAT_HOOKS {
            let base = self.chain(&table.chain(&format!("nat-{}", hook.name().to_lowercase())))?;
            rules.hooked.extend(
                base.and_then(|base| base.jump_to("services")).filter(|_| !services.rules.is_empty()).map(|_| hook),
            );
        }
        let addresses = self.nft.elements(&table, "nodeport-ips")?;
        rules.node_port_addresses =
            addresses.map(|all| all.iter().filter_map(|element| Some(family.ip(&element.key)?.into())).collect());
        for map in ["service-nodeports", "service-ips", "no-endpoint-nodeports", "no-endpoint-services"] {
            rules.entries.extend(
                self.nft.elements(&table, map)?.iter().flatten().filter_map(|element| map_entry(element, family)),
            );
        }
        Ok(Some(rules))
    }
}

/// A key is an optional address, then the protocol and the port, each padded to four bytes.
pub(super) fn map_entry(element: &Element, family: Family) -> Option<ProxyEntry> {
    let (ip, &[Rule::TCP, _, _, _, high, low, _, _]) = element.key.split_last_chunk()? else { return None };
    let (treatment, (service, port_name)) = match &element.action {
        Action::Jump(chain) if chain != "reject-chain" => (Treatment::Translate, service_in_chain(chain)?),
        Action::Drop => (Treatment::NoLocalEndpoints, service_in_comment(element.comment.as_deref()?)?),
        _ => (Treatment::NoEndpoints, service_in_comment(element.comment.as_deref()?)?),
    };
    Some(ProxyEntry { service, port_name, ip: family.ip(ip), port: u16::from_be_bytes([high, low]), treatment })
}
