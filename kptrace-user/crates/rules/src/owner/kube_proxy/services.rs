//! Finds the Services in kube-proxy's rules, by its chains' names, its maps and its comments.

use std::sync::Arc;

use ipnet::IpNet;
use model::{
    facts::{
        ObjectName,
        cluster::OfferedPort,
        rules::{Backend, ProxyEntry, ProxyRules, Treatment},
    },
    net::{Address, Family, Hook, Protocol},
};

use super::{SERVICES, TABLE, service_in_chain, service_in_comment};
use crate::{
    Chain, Ruleset, Site, Table,
    rule::{Action, Data, Element, Expression, Field, Rule, SetId, Side, Test, Type, from_number},
};

const NODE_PORTS: &str = "KUBE-NODEPORTS";

/// kube-proxy's rules of one family in one backend.
#[derive(Clone, Copy)]
pub struct Proxy<'r> {
    pub backend: Backend,
    pub(super) family: Family,
    /// The nat table, or its own.
    pub(super) table: &'r Table,
    filter: Option<&'r Table>,
    services: &'r Chain,
}

/// What the rules do for one port of a Service, of any protocol.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub protocol: u8,
    pub port: ProxyEntry,
    /// Whether its rule says that the address is the ClusterIP. No rule of nftables mode does.
    is_cluster_ip: bool,
}

/// The rules that serve a destination, with its entries alone.
pub fn serving(proxies: &[Arc<ProxyRules>], destination: Address) -> Option<ProxyRules> {
    let is_for_it =
        |entry: &&ProxyEntry| entry.port == destination.port && entry.ip.is_none_or(|ip| ip == destination.ip);
    let narrowed = proxies.iter().map(|rules| ProxyRules {
        backend: rules.backend,
        hooked: rules.hooked.clone(),
        node_port_addresses: rules.node_port_addresses.clone(),
        excluded_addresses: rules.excluded_addresses,
        entries: rules.entries.iter().filter(is_for_it).cloned().collect(),
    });
    // A change of mode can leave an old set of rules behind.
    narrowed.min_by_key(|rules| (rules.entries.is_empty(), rules.hooked.is_empty()))
}

impl<'r> Proxy<'r> {
    /// One for each backend that has any.
    pub fn all(rules: &'r Ruleset, family: Family) -> impl Iterator<Item = Self> {
        rules.named(TABLE, family).chain(rules.named("nat", family)).filter_map(move |table| {
            let services = table.chain(if table.name == TABLE { "services" } else { SERVICES })?;
            let filter = rules.named("filter", family).find(|filter| filter.is_legacy() == table.is_legacy());
            Some(Self { backend: table.id(family, Hook::Prerouting.name()).backend, family, table, filter, services })
        })
    }

    pub(super) fn is_native(self) -> bool {
        self.backend == Backend::Nftables
    }

    pub fn is_in_ipvs_mode(self) -> bool {
        !self.is_native() && self.table.chain("KUBE-NODE-PORT").is_some()
    }

    /// With the entries for one protocol alone.
    pub fn rules(self, protocol: Protocol) -> ProxyRules {
        let entries = self.entries().into_iter().filter(|entry| entry.protocol == protocol as u8);
        let (node_port_addresses, excluded_addresses) = self.node_port_addresses();
        ProxyRules {
            backend: self.backend,
            hooked: [Hook::Prerouting, Hook::Output].into_iter().filter(|hook| self.is_hooked(*hook)).collect(),
            node_port_addresses,
            excluded_addresses,
            entries: entries.map(|entry| entry.port).collect(),
        }
    }

    fn is_hooked(self, hook: Hook) -> bool {
        let bases = self.table.base_chains.iter().filter(|base| base.is_nat && base.site == Site::Hook(hook));
        let mut rules = bases.filter_map(|base| self.table.chain(&base.name)).flat_map(|chain| &chain.rules);
        rules.any(|rule| rule.target() == Some(&self.services.name))
            && !(self.is_native() && self.services.rules.is_empty())
    }

    fn node_port_addresses(self) -> (Option<Vec<IpNet>>, Option<IpNet>) {
        if self.is_native() {
            let set = self.elements("nodeport-ips", &[self.address_type()], None);
            return (set.map(|all| all.iter().filter_map(|element| element.key.first()?.network()).collect()), None);
        }
        let jumps = self.services.rules.iter().filter(|rule| rule.target() == Some(NODE_PORTS)).map(Rule::summary);
        (jumps.clone().map(|rule| rule.destination).collect(), jumps.clone().find_map(|rule| rule.excluded_destination))
    }

    fn address_type(self) -> Type {
        if self.family == Family::Ipv4 { Type::Ipv4 } else { Type::Ipv6 }
    }

    fn elements(self, name: &str, key: &[Type], data: Option<Data>) -> Option<&'r [Element]> {
        Some(&self.table.named_set(&SetId { name: name.into(), key: key.into(), data })?.elements)
    }

    /// The elements of the maps that lead to a Service's chains or refuse its packets, in nftables mode.
    fn map_elements(self) -> impl Iterator<Item = &'r Element> {
        let key = [self.address_type(), Type::Protocol, Type::Port];
        let maps =
            [("service-nodeports", 1), ("service-ips", 0), ("no-endpoint-nodeports", 1), ("no-endpoint-services", 0)];
        maps.into_iter()
            .filter_map(move |(name, first)| self.elements(name, &key[first..], Some(Data::Verdict)))
            .flatten()
    }

    pub fn entries(self) -> Vec<Entry> {
        if self.is_native() {
            return self.map_elements().filter_map(map_entry).collect();
        }
        let in_filter = |name| self.filter?.chain(name);
        let chains = [
            Some(self.services),
            self.table.chain(NODE_PORTS),
            in_filter("KUBE-EXTERNAL-SERVICES"),
            in_filter(SERVICES),
        ];
        let entries = chains
            .into_iter()
            .flatten()
            .flat_map(|chain| chain.rules.iter().filter_map(|rule| self.rule_entry(chain, rule)));
        let mut entries: Vec<_> = entries.collect();
        entries.dedup();
        entries
    }

    fn rule_entry(self, chain: &Chain, rule: &Rule) -> Option<Entry> {
        let (comment, summary) = (rule.comment.as_deref()?, rule.summary());
        let ((service, port_name), mut treatment) = (service_in_comment(comment)?, treatment(rule)?);
        // Before 1.24 the chain for local endpoints said itself that there were none.
        let local =
            rule.target().filter(|target| target.starts_with("KUBE-XLB-")).and_then(|name| self.table.chain(name));
        if local
            .is_some_and(|local| local.rules.iter().any(|it| self::treatment(it) == Some(Treatment::NoLocalEndpoints)))
        {
            treatment = Treatment::NoLocalEndpoints;
        }
        let ip = summary.destination.filter(|_| chain.name != NODE_PORTS).map(|network| network.addr());
        Some(Entry {
            protocol: summary.protocol.unwrap_or(Protocol::Tcp as u8),
            port: ProxyEntry { service, port_name, ip, port: *summary.ports.first()?.start(), treatment },
            is_cluster_ip: chain.name == SERVICES
                && (comment.ends_with(" cluster IP") || treatment != Treatment::Translate),
        })
    }

    /// Every port that it has at this address, if that is a ClusterIP, and every NodePort of this number.
    pub fn ports_near(self, Address { ip, port }: Address) -> Vec<OfferedPort> {
        let listed = self.is_native().then(|| self.elements("cluster-ips", &[self.address_type()], None)).flatten();
        let is_listed =
            listed.into_iter().flatten().any(|it| it.key.first().and_then(|it| it.network()) == Some(ip.into()));
        let is_near = |entry: &Entry| match entry.port.ip {
            Some(own) => own == ip && (entry.is_cluster_ip || is_listed),
            None => entry.port.port == port,
        };
        let offered = self.entries().into_iter().filter(is_near).map(|Entry { protocol, port, .. }| OfferedPort {
            service: port.service,
            protocol: Type::Protocol.name(protocol.into()).unwrap_or_default().to_uppercase().into(),
            port: port.port,
            is_node_port: port.ip.is_none(),
            is_load_balancer: false,
        });
        offered.collect()
    }

    /// The health-check NodePorts that it accepts. Only iptables mode has such rules.
    pub fn health_checks(self) -> Vec<(u16, ObjectName)> {
        let health_check = |rule: &Rule| {
            let comment = rule.comment.as_deref().filter(|comment| comment.ends_with(" health check node port"))?;
            Some((*rule.summary().ports_of(Protocol::Tcp).first()?.start(), service_in_comment(comment)?.0))
        };
        let accepts = self.filter.filter(|_| !self.is_native()).and_then(|filter| filter.chain(NODE_PORTS));
        accepts.iter().flat_map(|chain| &chain.rules).filter_map(health_check).collect()
    }

    /// Its `clusterCIDR`, by the rules that masquerade for a ClusterIP all that comes from elsewhere.
    pub fn pod_network(self) -> Option<IpNet> {
        const MAX_CHAINS: usize = 4;
        let excluded_source = |rule: &Rule| {
            rule.matches().find_map(|it| match &it.test {
                Test::Compare { of: Expression::Field(Field::Address(Side::Source)), with, is_negated: true } => {
                    with.network()
                }
                _ => None,
            })
        };
        let in_chain = |chain: &Chain| chain.rules.iter().find_map(excluded_source);
        let by_map =
            self.is_native().then(|| self.map_elements()).into_iter().flatten().filter_map(|it| it.action.target());
        let targets = self.services.rules.iter().filter_map(Rule::target).chain(by_map);
        let of_services =
            targets.filter(|name| name.starts_with("KUBE-SVC-") || name.starts_with("service-")).take(MAX_CHAINS);
        in_chain(self.services).or_else(|| of_services.filter_map(|name| self.table.chain(name)).find_map(in_chain))
    }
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

/// A key is an optional address, then the protocol and the port.
fn map_entry(element: &Element) -> Option<Entry> {
    let (ip, [protocol, port]) = element.key.split_last_chunk()?;
    let (treatment, (service, port_name)) = match (element.action.target(), &element.action) {
        (Some(chain), _) if chain != "reject-chain" => (Treatment::Translate, service_in_chain(chain)?),
        (_, Action::Drop) => (Treatment::NoLocalEndpoints, service_in_comment(element.comment.as_deref()?)?),
        _ => (Treatment::NoEndpoints, service_in_comment(element.comment.as_deref()?)?),
    };
    let ip = if let [ip] = ip { Some(from_number(ip.exact()?)) } else { None };
    let port = ProxyEntry { service, port_name, ip, port: port.exact()?.try_into().ok()?, treatment };
    Some(Entry { protocol: protocol.exact()?.try_into().ok()?, port, is_cluster_ip: false })
}
