//! Which SYNs and datagrams to follow, and how that becomes ports and addresses as Services change.

use std::{collections::BTreeSet, net::IpAddr, ops::RangeInclusive};

use anyhow::{Result, bail};
use kubernetes::{Catalog, Port, Service};
use linux::{
    node::reachability::Targets,
    probes::{Destinations, Networks},
};
use model::{
    coverage::Coverage,
    facts::{ObjectName, rules::ProxyEntry},
    net::{Address, Protocol},
    pod_selection::{End, PodQuery, SelectedPods},
    text,
};
use smol_str::SmolStr;

use super::pods;

pub const USUAL_NODE_PORTS: RangeInclusive<u16> = 30000..=32767;
/// Each is looked up every second, in each pod too.
const MAX_TO_REACH: usize = 32;

#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub protocols: Vec<Protocol>,
    pub ports: Vec<RangeInclusive<u16>>,
    pub services: Vec<ObjectName>,
    /// Selects all of its Services.
    pub namespace: Option<SmolStr>,
    /// Narrows to the attempts at whose ends they are.
    pub pods: Vec<PodQuery>,
    /// Whether to start only once the Services are known, though nothing is selected by them.
    pub awaits_services: bool,
    /// Followed as they are, whatever Service they belong to.
    pub addresses: Vec<Address>,
    pub networks: Networks,
    /// If other nodes are traced too, this one's name. The SYNs that they translate to its pods are
    /// then followed as well.
    pub among_others: Option<SmolStr>,
}

/// What a selection has come to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selected {
    pub asked: Destinations,
    /// This node's endpoints of the Services that were asked for.
    pub onward: BTreeSet<Address>,
    pub to_reach: Targets,
    pub pods: Vec<SelectedPods>,
}

impl Selected {
    pub fn all(&self) -> Destinations {
        let mut all = self.asked.clone();
        all.addresses.extend(&self.onward);
        all
    }

    /// Claims no more than the selection of pods leaves of `coverage`, and less where a coverage cannot say that.
    pub fn narrow(&self, mut coverage: Coverage) -> Coverage {
        for pods in &self.pods {
            let networks = if pods.end == End::Server { &mut coverage.to } else { &mut coverage.from };
            if !networks.is_empty() || pods.addresses.is_empty() {
                return Coverage { ports: Vec::new(), addresses: BTreeSet::new(), ..coverage };
            }
            networks.extend(pods.addresses.iter().copied().map(ipnet::IpNet::from));
        }
        if !self.pods.is_empty() {
            coverage.addresses.extend(&self.asked.addresses);
        }
        coverage
    }
}

/// What is known of Services.
pub enum Known<'a> {
    Nothing,
    Catalog { catalog: &'a Catalog, is_live: bool, node: &'a SmolStr },
    Rules(&'a [ProxyEntry]),
}

impl Selection {
    fn is_every_node_port(&self) -> bool {
        self.has_no_destination() && self.networks.to.is_empty() && self.pods.is_empty()
    }

    fn has_no_destination(&self) -> bool {
        self.ports.is_empty() && !self.names_services() && self.addresses.is_empty()
    }

    pub fn names_services(&self) -> bool {
        !self.services.is_empty() || self.namespace.is_some()
    }

    fn is_named(&self, service: &ObjectName) -> bool {
        self.services.contains(service) || self.namespace.as_ref() == Some(&service.namespace)
    }

    /// With UDP, a port is selected whichever of the two it is declared for, since a client may use the wrong one.
    pub fn declared_protocols(&self) -> &'static [Protocol] {
        if self.protocols.contains(&Protocol::Udp) { &Protocol::FOLLOWED } else { &[Protocol::Tcp] }
    }

    fn ports_of<'a>(&self, service: &'a Service) -> impl Iterator<Item = &'a Port> {
        self.declared_protocols().iter().flat_map(|protocol| service.ports_of(*protocol))
    }

    pub fn follows_services(&self) -> bool {
        !self.can_start_alone() || self.is_every_node_port()
    }

    /// Whether it can begin before the cluster has answered.
    pub fn can_start_alone(&self) -> bool {
        !(self.names_services() || self.follows_onward() || self.awaits_services || !self.pods.is_empty())
    }

    /// With `--to` alone no Service is meant, and lifting it would select every SYN.
    fn follows_onward(&self) -> bool {
        self.among_others.is_some() && (self.networks.to.is_empty() || !self.ports.is_empty() || self.names_services())
    }

    /// Those that the kernel applies. A SYN that another node has translated has other addresses.
    pub fn probed_networks(&self) -> Networks {
        match self.follows_onward() {
            true => Networks { not_from: self.networks.not_from.clone(), ..Networks::default() },
            false => self.networks.clone(),
        }
    }

    /// `addresses` are those of each of its queries for pods.
    pub fn resolve(&self, known: &Known, addresses: &[BTreeSet<IpAddr>]) -> Selected {
        let mut asked = self.destinations(known);
        let catalog = if let Known::Catalog { catalog, .. } = known { Some(*catalog) } else { None };
        let pods = pods::selected(&self.pods, addresses, catalog);
        asked.ends = pods::ends(&pods, catalog);
        let to_reach = self.to_reach(known, &asked);
        let mut onward = self.onward(known);
        // Alone, a node cannot tell which of its pods' connections came from a NodePort, so it shows just their failures.
        if self.among_others.is_none() {
            asked.if_failing.extend(std::mem::take(&mut onward));
        }
        Selected { asked, onward, to_reach, pods }
    }

    /// The Services' own addresses come first, since only they are often without a route.
    fn to_reach(&self, known: &Known, asked: &Destinations) -> Targets {
        let is_any = self.networks.to.is_empty() && !asked.ports.is_empty();
        let services = if let Known::Catalog { catalog, .. } = known { Some(&catalog.services) } else { None };
        let is_named = |(name, _): &(&ObjectName, _)| self.is_named(name);
        let of_services = services.into_iter().flatten().filter(is_named).flat_map(|(_, it)| &it.addresses);
        let others: BTreeSet<_> = asked.addresses.iter().map(|address| address.ip).collect();
        let of_networks = self.networks.to.iter().filter_map(|network| network.hosts().next());
        let addresses = of_networks.chain(of_services.map(|(ip, _)| *ip)).chain(others).take(MAX_TO_REACH).collect();
        Targets { addresses, is_any }
    }

    fn onward(&self, known: &Known) -> BTreeSet<Address> {
        let (Known::Catalog { catalog, node, .. }, true) = (known, self.follows_onward() || self.is_every_node_port())
        else {
            return BTreeSet::new();
        };
        let node = self.among_others.as_ref().unwrap_or(node);
        let has = |number: u16| self.ports.iter().any(|range| range.contains(&number));
        let mut onward = BTreeSet::new();
        for (name, service) in &catalog.services {
            for port in self.ports_of(service) {
                let by_node_port = port.node_port.is_some_and(|number| has(number) || self.is_every_node_port());
                if by_node_port || has(port.port) || self.is_named(name) {
                    let here = catalog
                        .listed_endpoints(name, port)
                        .filter(|it| it.node.as_ref().is_none_or(|own| own == node));
                    onward.extend(here.map(|endpoint| endpoint.address));
                }
            }
        }
        onward
    }

    /// What can be followed before anything is known of Services.
    fn at_first(&self) -> Destinations {
        let ports = match &self.ports[..] {
            [] if self.is_every_node_port() => vec![USUAL_NODE_PORTS],
            [] if self.has_no_destination() => vec![1..=u16::MAX],
            ports => ports.into(),
        };
        Destinations { ports, addresses: self.addresses.iter().copied().collect(), ..Destinations::default() }
    }

    fn destinations(&self, known: &Known) -> Destinations {
        let mut selected = self.at_first();
        let is_named = |name: &ObjectName| self.is_named(name);
        match *known {
            Known::Nothing => {}
            Known::Catalog { catalog, is_live, .. } => {
                if is_live && self.is_every_node_port() {
                    selected.ports.clear();
                }
                for (name, service) in
                    catalog.services.iter().filter(|(name, _)| self.is_every_node_port() || is_named(name))
                {
                    for port in self.ports_of(service) {
                        selected.ports.extend(port.node_port.map(|number| number..=number));
                        if is_named(name) {
                            let own = service.addresses.iter().map(|&(ip, _)| Address { ip, port: port.port });
                            for address in own.chain(catalog.listed_endpoints(name, port).map(|it| it.address)) {
                                selected.addresses.insert(address);
                                selected.dns.extend(port.is_dns.then_some(address));
                            }
                        }
                    }
                }
            }
            Known::Rules(entries) => {
                for entry in entries.iter().filter(|entry| self.is_every_node_port() || is_named(&entry.service)) {
                    match entry.ip {
                        None => selected.ports.push(entry.port..=entry.port),
                        Some(ip) if is_named(&entry.service) => {
                            _ = selected.addresses.insert(Address { ip, port: entry.port })
                        }
                        Some(_) => {}
                    }
                }
            }
        }
        selected
    }

    /// Fails if a Service that was asked for is not known, or has no traffic to follow.
    pub fn check(&self, known: &Known) -> Result<()> {
        let (names, source): (Vec<&ObjectName>, _) = match known {
            Known::Nothing => return Ok(()),
            Known::Catalog { catalog, is_live, .. } => {
                (catalog.services.keys().collect(), if *is_live { "the cluster" } else { "the file" })
            }
            Known::Rules(entries) => {
                (entries.iter().map(|entry| &entry.service).collect(), "kube-proxy's rules on this node")
            }
        };
        if let Some(missing) = self.services.iter().find(|wanted| !names.contains(wanted)) {
            bail!("there is no Service {missing} in {source}{}", text::near(&missing.name, names, |name| &name.name));
        }
        if let Some(empty) =
            self.namespace.as_ref().filter(|wanted| names.iter().all(|name| name.namespace != **wanted))
        {
            let hint = text::near(empty, names.iter().map(|name| &name.namespace), |name| name);
            bail!("there is no Service in the namespace {empty} in {source}{hint}");
        }
        let Known::Catalog { catalog, .. } = known else { return Ok(()) };
        for name in &self.services {
            if let Some(target) = catalog.services.get(name).and_then(|service| service.external_name.as_ref()) {
                bail!(
                    "{name} is an ExternalName Service: only a name in DNS for {target}, with no address or rules of its own. \
                     Find that name's address with `getent hosts {}`, and watch it with --to ADDRESS",
                    text::word(target)
                );
            }
        }
        Ok(())
    }

    /// "port 30465 from 192.0.2.0/24".
    pub fn words(&self) -> String {
        let range = |range: &RangeInclusive<u16>| match range.start() == range.end() {
            true => format!("port {}", range.start()),
            false => format!("ports {}-{}", range.start(), range.end()),
        };
        let services = self.services.iter().map(|name| format!("Service {name}"));
        let namespace = self.namespace.iter().map(|name| format!("the Services of {name}"));
        let named: Vec<_> = self.ports.iter().map(range).chain(services).chain(namespace).collect();
        let mut words = match named.is_empty() {
            true if self.is_every_node_port() => "any NodePort".into(),
            true => "any port".into(),
            false => text::list(named),
        };
        for (preposition, networks) in
            [("on", &self.networks.to), ("from", &self.networks.from), ("not from", &self.networks.not_from)]
        {
            if !networks.is_empty() {
                words += &format!(" {preposition} {}", text::list(networks));
            }
        }
        words.extend(self.pods.iter().map(|query| format!(" {query}")));
        words
    }
}
