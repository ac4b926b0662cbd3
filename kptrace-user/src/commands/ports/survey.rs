//! Reads all that is known of the node's ports, once, and notes what could not be read.

use std::{collections::HashMap, io, net::IpAddr};

use anyhow::{Context, Result};
use kubernetes::{Snapshot, Sources};
use linux::{
    netlink::Socket,
    node::{
        self, kube_proxy, links, processes,
        sockets::{self, Connection},
    },
    rulebook::{Rulebook, ServicePorts, published::Published},
};
use model::{
    facts::{
        ObjectName,
        ipvs::{self, VirtualService},
        kube_proxy::{Distribution, KubeProxyHealth},
        node::{Link, Listener, Process},
        other_proxy::OtherProxy,
        rules::Backend,
    },
    net::{Family, SocketId},
    text,
    time::Moment,
};
use smol_str::SmolStr;

use super::{Protocol, ephemeral::Ephemeral};

#[derive(Default)]
pub struct Survey {
    pub node: SmolStr,
    /// Before the rules were read.
    pub started: Moment,
    /// Those that another machine could use, the likeliest first.
    pub addresses: Vec<IpAddr>,
    pub listeners: Vec<(Protocol, Listener)>,
    pub connections: Vec<Connection>,
    pub owners: HashMap<SocketId, Process>,
    /// The VXLAN and Geneve devices, by their UDP port.
    pub tunnels: Vec<(u16, SmolStr)>,
    /// Where kube-proxy's flags put its metrics and its health check, if they move them.
    pub moved_ports: [Option<u16>; 2],
    /// `None` if they could not be read.
    pub rules: Option<Rules>,
    /// What serves the Services with tables that are not read, where kube-proxy's rules do not.
    pub other_proxy: Option<String>,
    /// Only if a Service has changed lately.
    pub kube_proxy: Option<KubeProxyHealth>,
    pub distribution: Option<Distribution>,
    /// `None` unless kube-proxy is in IPVS mode, and its table could be read.
    pub virtual_services: Option<Vec<VirtualService>>,
    pub ephemeral: Option<Ephemeral>,
    pub cluster: Snapshot,
    /// What could not be read, and what is missing because of it.
    pub gaps: Vec<String>,
}

#[derive(Default)]
pub struct Rules {
    pub proxies: Vec<ServicePorts>,
    pub published: Vec<Published>,
    /// The backends of a family that has rules in both iptables-legacy and nftables.
    pub rival_backends: Vec<Backend>,
}

impl Survey {
    pub async fn take(sources: &Sources) -> Result<Self> {
        let links = links::read(&mut Socket::new()).context("cannot list this node's addresses")?;
        let all: Vec<_> = links.iter().flat_map(|link| &link.addresses).map(|address| address.addr()).collect();
        let on_node = tokio::task::spawn_blocking(move || Self::of_node(&links));
        let cluster = Snapshot::take(sources, &all).await?;
        let mut survey = Self { cluster, ..on_node.await?? };
        survey.addresses.sort_by_key(|ip| !survey.cluster.node_addresses.contains(ip));
        survey.gaps.extend(survey.cluster.gap());
        if survey.cluster.catalog.as_ref().is_some_and(|catalog| !catalog.written_at.is_empty()) {
            survey.kube_proxy = Some(tokio::task::spawn_blocking(|| kube_proxy::health(&mut Socket::new())).await?);
        }
        Ok(survey)
    }

    fn of_node(links: &[Link]) -> Result<Self> {
        let mut survey = Self {
            node: host::name(),
            started: host::now(),
            addresses: reachable_addresses(links),
            virtual_services: ipvs::is_proxy_mode(links).then(|| node::ipvs::read().ok()).flatten(),
            ephemeral: Ephemeral::read(),
            tunnels: links.iter().filter_map(|link| Some((link.tunnel_port?, link.name.clone()))).collect(),
            ..Self::default()
        };
        survey.read_sockets().context("cannot list this node's sockets")?;
        survey.distribution = kube_proxy::distribution(survey.owners.values().any(|it| it.process == kube_proxy::NAME));
        match read_rules() {
            Ok(rules) => survey.rules = Some(rules),
            Err(error) => {
                let why = match error.kind() {
                    io::ErrorKind::PermissionDenied => "that needs root".into(),
                    _ => error.to_string(),
                };
                survey
                    .gaps
                    .push(format!("cannot read the rules ({why}), so NodePorts are unconfirmed and hostPorts unseen"));
            }
        }
        survey.other_proxy = match ipvs::is_proxy_mode(links) {
            true => Some("IPVS".into()),
            false => OtherProxy::among(links).filter(|_| survey.proxies().next().is_none()).map(ToString::to_string),
        };
        Ok(survey)
    }

    /// Whether kube-proxy may still have the Service's last change to apply, without being late.
    pub fn is_sync_pending(&self, service: &ObjectName) -> bool {
        let written_at = self.cluster.catalog.as_ref().and_then(|catalog| catalog.written_at.get(service));
        written_at.zip(self.kube_proxy.as_ref()).is_some_and(|(at, health)| health.may_be_in_time(*at, self.started))
    }

    fn read_sockets(&mut self) -> io::Result<()> {
        let socket = &mut Socket::new();
        self.listeners.extend(sockets::listeners(socket)?.into_iter().map(|listener| (Protocol::Tcp, listener)));
        self.connections = sockets::connections(socket)?;
        match sockets::udp_listeners(socket) {
            Ok(listeners) => self.listeners.extend(listeners.into_iter().map(|listener| (Protocol::Udp, listener))),
            Err(error) => {
                self.gaps.push(format!("cannot list UDP sockets, for which the kernel needs udp_diag: {error}"))
            }
        }
        let listening = || self.listeners.iter().map(|(_, listener)| listener.socket);
        let connected = self.connections.iter().map(|connection| connection.socket);
        self.owners = processes::owners(&listening().chain(connected).collect());
        let unowned = listening().filter(|socket| !self.owners.contains_key(socket)).count();
        if unowned > 0 && !rustix::process::geteuid().is_root() {
            self.gaps.push(format!("cannot name the owners of {} without root", text::count(unowned, "socket")));
        }
        if let Some(process) = self.owners.values().find(|owner| owner.process == kube_proxy::NAME) {
            let port =
                |flag| processes::flag(process.pid, flag)?.parse().ok().map(|at: std::net::SocketAddr| at.port());
            self.moved_ports = ["--metrics-bind-address", "--healthz-bind-address"].map(port);
        }
        Ok(())
    }

    pub fn addresses_in(&self, family: Family) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().copied().filter(move |ip| Family::of(*ip) == family)
    }

    pub fn listeners_on(&self, protocol: Protocol, port: u16) -> impl Iterator<Item = &Listener> {
        let is_on = move |(own, listener): &&(Protocol, Listener)| *own == protocol && listener.address.port == port;
        self.listeners.iter().filter(is_on).map(|(_, listener)| listener)
    }

    /// The process and its id, in words.
    pub fn owner_name(&self, socket: SocketId) -> String {
        self.owners.get(&socket).map_or("an unidentified process".into(), Process::to_string)
    }

    pub fn is_kube_proxys(&self, socket: SocketId) -> bool {
        self.owners.get(&socket).is_some_and(|owner| owner.process == kube_proxy::NAME)
    }

    pub fn has_kube_proxys_rules(&self) -> bool {
        self.proxies().next().is_some() || self.virtual_services.is_some()
    }

    pub fn proxies(&self) -> impl Iterator<Item = &ServicePorts> {
        self.rules.iter().flat_map(|rules| &rules.proxies)
    }
}

fn reachable_addresses(links: &[Link]) -> Vec<IpAddr> {
    // With IPVS, every ClusterIP is put on a device.
    let mut links: Vec<_> = links
        .iter()
        .filter(|link| link.is_up && !matches!(link.name.as_str(), "kube-ipvs0" | "kube-dummy-if"))
        .collect();
    links.sort_by_key(|link| link.is_tunnel() || link.is_kind("bridge") || link.is_kind("dummy") || link.name == "lo");
    let all = links.into_iter().flat_map(|link| &link.addresses).map(|address| address.addr());
    all.filter(|ip| !ip.is_loopback() && !model::net::is_link_local(*ip)).collect()
}

fn read_rules() -> io::Result<Rules> {
    let read = |family| -> io::Result<_> {
        let mut book = Rulebook::default();
        book.check_access()?;
        Ok((book.service_ports(family)?, book.published(family)?, book.backends(family)?))
    };
    let families =
        std::thread::scope(|scope| Family::BOTH.map(|family| scope.spawn(move || read(family))).map(|it| it.join()));
    let mut rules = Rules::default();
    for family in families {
        let (proxy, published, backends) = family.map_err(|_| io::Error::other("the reader crashed"))??;
        rules.proxies.extend(proxy);
        // An `inet` table is read once for each family.
        let fresh: Vec<_> = published.into_iter().filter(|rule| !rules.published.contains(rule)).collect();
        rules.published.extend(fresh);
        if backends.len() > rules.rival_backends.len().max(1) && backends.contains(&Backend::IptablesLegacy) {
            rules.rival_backends = backends;
        }
    }
    Ok(rules)
}
