//! Finds the Services in kube-proxy's rules, by its chain names and comments.

use std::{collections::HashSet, io, sync::Arc};

use smol_str::SmolStr;

use super::legacy;
use super::{Rulebook, nft::Element, save::summarize};
use crate::{
    facts::{
        ObjectName, ipvs,
        rules::{Action, Backend, Chain, ProxyEntry, ProxyRules, Rule, TableId, Treatment},
    },
    net::{Address, Family, Hook},
    netlink::Socket,
    node::links,
};

const BACKENDS: [Backend; 3] = [Backend::Nftables, Backend::IptablesNft, Backend::IptablesLegacy];
const NAT_HOOKS: [Hook; 2] = [Hook::Prerouting, Hook::Output];

impl Rulebook {
    /// The rules that serve a destination, with its entries alone.
    pub fn proxy(&mut self, destination: Address) -> io::Result<Option<ProxyRules>> {
        let narrowed = self.proxies(destination.family())?.into_iter().map(|rules| {
            let is_for_it =
                |entry: &&ProxyEntry| entry.port == destination.port && entry.ip.is_none_or(|ip| ip == destination.ip);
            let entries = rules.entries.iter().filter(is_for_it).cloned().collect();
            ProxyRules {
                backend: rules.backend,
                hooked: rules.hooked.clone(),
                node_port_addresses: rules.node_port_addresses.clone(),
                entries,
            }
        });
        // A change of mode can leave an old set of rules behind.
        Ok(narrowed.min_by_key(|rules| (rules.entries.is_empty(), rules.hooked.is_empty())))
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
        let has_ipvs_services = std::fs::read_to_string("/proc/net/ip_vs").is_ok_and(|table| table.contains("\nTCP "));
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

/// `chain` gives a chain by its table and name, from the kernel or from a dump.
pub fn from_iptables(
    backend: Backend,
    mut chain: impl FnMut(&str, &str) -> io::Result<Option<Arc<Chain>>>,
) -> io::Result<Option<ProxyRules>> {
    let Some(services) = chain("nat", "KUBE-SERVICES")? else { return Ok(None) };
    let to_node_ports = services.rules.iter().filter(|rule| rule.target() == Some("KUBE-NODEPORTS"));
    let node_port_addresses = to_node_ports.map(|rule| rule.destination).collect();
    let mut rules = ProxyRules { backend, hooked: Vec::new(), node_port_addresses, entries: Vec::new() };
    for hook in NAT_HOOKS {
        rules.hooked.extend(chain("nat", hook.name())?.and_then(|base| base.jump_to("KUBE-SERVICES")).map(|_| hook));
    }
    for (table, name) in [
        ("nat", "KUBE-SERVICES"),
        ("nat", "KUBE-NODEPORTS"),
        ("filter", "KUBE-EXTERNAL-SERVICES"),
        ("filter", "KUBE-SERVICES"),
    ] {
        for rule in chain(table, name)?.iter().flat_map(|chain| &chain.rules) {
            let Some(mut entry) = rule_entry(rule, name == "KUBE-NODEPORTS") else { continue };
            // Before 1.24 the chain for local endpoints said itself that there were none.
            if let Some(local) = rule.target().filter(|target| target.starts_with("KUBE-XLB-"))
                && chain("nat", local)?.is_some_and(|local| {
                    local.rules.iter().any(|rule| treatment(rule) == Some(Treatment::NoLocalEndpoints))
                })
            {
                entry.treatment = Treatment::NoLocalEndpoints;
            }
            rules.entries.push(entry);
        }
    }
    rules.entries.dedup();
    Ok(Some(rules))
}

fn treatment(rule: &Rule) -> Option<Treatment> {
    let is_service_chain = |target: &str| {
        ["KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-FW-", "KUBE-XLB-"].iter().any(|prefix| target.starts_with(prefix))
    };
    match rule.comment.as_deref()? {
        comment if comment.ends_with(" has no endpoints") => Some(Treatment::NoEndpoints),
        comment if comment.ends_with(" has no local endpoints") => Some(Treatment::NoLocalEndpoints),
        _ => rule.target().is_some_and(is_service_chain).then_some(Treatment::Translate),
    }
}

fn rule_entry(rule: &Rule, is_node_port: bool) -> Option<ProxyEntry> {
    let (service, port_name) = service_in_comment(rule.comment.as_deref()?)?;
    let ip = rule.destination.filter(|_| !is_node_port).map(|network| network.addr());
    Some(ProxyEntry { service, port_name, ip, port: *rule.tcp_ports().first()?.start(), treatment: treatment(rule)? })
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

/// `namespace/name:port`, then maybe words. An unnamed port kept its colon before 1.19.
pub fn service_in_comment(comment: &str) -> Option<(ObjectName, Option<SmolStr>)> {
    let first = comment.split(' ').next()?;
    let (service, port) = first.split_once(':').unwrap_or((first, ""));
    Some((service.parse().ok()?, (!port.is_empty()).then(|| port.into())))
}

/// `kind-HASH-namespace/name/protocol/port`.
pub(super) fn service_in_chain(chain: &str) -> Option<(ObjectName, Option<SmolStr>)> {
    let mut parts = chain.splitn(3, '-').nth(2)?.split('/');
    let service = ObjectName { namespace: parts.next()?.into(), name: parts.next()?.into() };
    Some((service, parts.nth(1).filter(|port| !port.is_empty()).map(Into::into)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn names_come_back_out_of_comments_and_chains(namespace in "[a-z][a-z0-9-]{0,9}", name in "[a-z][a-z0-9-]{0,9}", port in "[a-z-]{0,4}") {
            let expected = Some((ObjectName { namespace: namespace.as_str().into(), name: name.as_str().into() }, (!port.is_empty()).then(|| port.as_str().into())));
            prop_assert_eq!(&service_in_comment(&format!("{namespace}/{name}:{port} cluster IP")), &expected);
            prop_assert_eq!(&service_in_chain(&format!("external-ABCD2345-{namespace}/{name}/tcp/{port}")), &expected);
        }
    }

    #[test]
    fn other_comments_name_no_service() {
        assert_eq!(service_in_comment("kubernetes service nodeports; NOTE: this must be the last rule"), None);
    }
}
