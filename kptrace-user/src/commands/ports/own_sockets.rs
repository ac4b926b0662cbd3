//! The ports that have a real socket on the node: kube-proxy's, and everyone else's.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
};

use linux::node::{
    kube_proxy::{HEALTH_PORT, METRICS_PORT},
    sockets::Connection,
};
use model::{
    facts::{ObjectName, cluster::Source, node::Listener},
    net::{Address, Family},
    report::Service,
    text,
};

use super::{Kind, Protocol, Role, Survey};

/// The programs that have kube-proxy built in, by the start of their names.
const EMBEDDERS: [&str; 2] = ["k3s", "kubelite"];

/// `translated` are the NodePorts and host ports.
pub fn find(survey: &Survey, translated: &[Role], is_asked: impl Fn(u16) -> bool) -> Vec<Role> {
    let node_ports: HashSet<_> =
        translated.iter().filter(|role| role.kind == Kind::NodePort).map(|role| (role.protocol, role.port)).collect();
    let mut health_checks = health_checks(survey);
    // A process may hold one socket for each address, or for each of its threads.
    let mut groups = BTreeMap::<_, Vec<&Listener>>::new();
    for (protocol, listener) in &survey.listeners {
        let is_reserving =
            survey.is_kube_proxys(listener.socket) && node_ports.contains(&(*protocol, listener.address.port));
        if !is_reserving {
            let owner = survey.owners.get(&listener.socket).map(|owner| &owner.process);
            groups.entry((*protocol, listener.address.port, owner)).or_default().push(listener);
        }
    }
    let mut roles: Vec<_> = groups
        .into_iter()
        .map(|((protocol, ..), sockets)| listening(survey, protocol, &sockets, &mut health_checks))
        .collect();
    roles.extend(health_checks.into_iter().map(|(port, service)| Role {
        brief: format!("{service}'s health check, but kube-proxy does not listen"),
        summary: format!("The healthCheckNodePort of Service {service}. kube-proxy should listen here and does not, so a load balancer gets no true answer from this node."),
        service: Some(service),
        ..Role::new(Protocol::Tcp, port, Kind::HealthCheckNodePort)
    }));
    let is_shown = |connection: &&Connection| {
        let own = connection.ends.source;
        (survey.is_kube_proxys(connection.socket) || is_asked(own.port))
            && !survey.listeners_on(Protocol::Tcp, own.port).any(|listener| listener.takes(own))
            // What a closed listener once accepted has no process either, and is no outgoing connection.
            && connection.socket.0 != 0
    };
    roles.extend(survey.connections.iter().filter(is_shown).map(|connection| outgoing(survey, connection)));
    roles
}

fn health_checks(survey: &Survey) -> BTreeMap<u16, Service> {
    let service = |name: &ObjectName, source| Service { name: name.clone(), port_name: None, source };
    let in_rules = survey.proxies().flat_map(|proxy| &proxy.health_checks).filter(|_| !survey.cluster.is_live);
    let services = survey.cluster.catalog.iter().flat_map(|catalog| &catalog.services);
    let intended =
        services.filter_map(|(name, it)| Some((it.health_check_port?, service(name, survey.cluster.source()))));
    in_rules.map(|(port, name)| (*port, service(name, Source::Rules))).chain(intended).collect()
}

/// `sockets` are those of one program on one port. A health check that it serves is taken from the map.
fn listening(
    survey: &Survey,
    protocol: Protocol,
    sockets: &[&Listener],
    health_checks: &mut BTreeMap<u16, Service>,
) -> Role {
    let (socket, port) = (sockets[0].socket, sockets[0].address.port);
    let owner = survey.owners.get(&socket);
    let tunnel = survey.tunnels.iter().find(|(own, _)| (Protocol::Udp, *own) == (protocol, port) && owner.is_none());
    let who = tunnel.map_or_else(|| survey.owner_name(socket), |(_, device)| format!("the kernel's tunnel {device}"));
    let is_embedded = owner.is_some_and(|owner| EMBEDDERS.iter().any(|name| owner.process.starts_with(name)));
    let may_be_proxy = protocol == Protocol::Tcp && (owner.is_none() || is_embedded || survey.is_kube_proxys(socket));
    let [metrics, health] = survey.moved_ports;
    let mut addresses: Vec<_> = sockets.iter().map(|listener| listener.address.ip).collect();
    addresses.sort();
    addresses.dedup();
    let takes = |family| {
        let is_dual = |it: &Listener| it.address.ip.is_ipv6() && it.address.ip.is_unspecified() && !it.is_ipv6_only;
        sockets.iter().any(|it| Family::of(it.address.ip.to_canonical()) == family || is_dual(it))
    };
    let families: Vec<_> = Family::BOTH.into_iter().filter(|family| takes(*family)).collect();
    let place = text::list(addresses.iter().map(|ip| coverage(*ip, sockets)));
    let service = if may_be_proxy { health_checks.remove(&port) } else { None };
    let (kind, what, why) = match &service {
        Some(service) => (
            Kind::HealthCheckNodePort,
            format!(", health check of {service}"),
            format!(
                " It is the healthCheckNodePort of Service {service}: over HTTP, kube-proxy tells load balancers whether this node has an endpoint. The Service's own traffic does not use it."
            ),
        ),
        None if may_be_proxy && port == metrics.unwrap_or(METRICS_PORT) => (
            Kind::KubeProxyMetrics,
            ", /metrics".into(),
            " kube-proxy serves /metrics and /proxyMode here, and no Service's traffic.".into(),
        ),
        None if may_be_proxy && port == health.unwrap_or(HEALTH_PORT) => (
            Kind::KubeProxyHealth,
            ", /healthz".into(),
            " kube-proxy serves /healthz here, for probes and load balancers, and no Service's traffic.".into(),
        ),
        None => (Kind::Listener, String::new(), String::new()),
    };
    let is_by_number = owner.is_none() && kind != Kind::Listener;
    let (mark, doubt) =
        if is_by_number { (" (going by the number)", " That goes by the port's number alone.") } else { ("", "") };
    Role {
        service,
        listener: owner.cloned(),
        addresses,
        families,
        brief: format!("{who}{what}{mark}, on {place}"),
        summary: format!("A socket of {who} listens on {place}.{why}{doubt}"),
        ..Role::new(protocol, port, kind)
    }
}

/// `ss` prints a wildcard without saying which families it takes.
fn coverage(ip: IpAddr, sockets: &[&Listener]) -> String {
    let is_ipv6_only = sockets.iter().filter(|it| it.address.ip == ip).all(|it| it.is_ipv6_only);
    match ip {
        IpAddr::V4(_) if ip.is_unspecified() => "0.0.0.0 (every IPv4 address)".into(),
        IpAddr::V6(_) if ip.is_unspecified() && is_ipv6_only => "[::] (every IPv6 address, no IPv4)".into(),
        IpAddr::V6(_) if ip.is_unspecified() => "[::] (every IPv6 and IPv4 address)".into(),
        _ if ip.to_canonical().is_loopback() => format!("{ip} (this node only)"),
        _ => ip.to_string(),
    }
}

fn outgoing(survey: &Survey, connection: &Connection) -> Role {
    let (own, peer, who) = (connection.ends.source, connection.ends.destination, survey.owner_name(connection.socket));
    let what = if is_api_server(survey, peer) { "the API server " } else { "" };
    Role {
        listener: survey.owners.get(&connection.socket).cloned(),
        addresses: vec![own.ip],
        families: vec![own.family()],
        target: Some(peer),
        brief: format!("no listener: {who} is connected to {what}{peer}"),
        summary: format!(
            "The source port of a connection from {who} to {what}{peer}. It is no listener: nobody can connect to it."
        ),
        ..Role::new(Protocol::Tcp, own.port, Kind::Outgoing)
    }
}

fn is_api_server(survey: &Survey, peer: Address) -> bool {
    let name = ObjectName { namespace: "default".into(), name: "kubernetes".into() };
    let in_catalog =
        survey.cluster.catalog.iter().any(|catalog| {
            catalog.matches(Protocol::Tcp, peer, &[], survey.started).iter().any(|port| port.name == name)
        });
    let port = (name, Some("https".into()));
    in_catalog || survey.proxies().filter_map(|proxy| proxy.targets.get(&port)).any(|targets| targets.contains(&peer))
}
