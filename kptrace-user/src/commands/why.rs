//! A source's node's share of `why`: it says where a name leads, and connects from inside a pod.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, SocketAddr},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use jiff::Timestamp;
use linux::{
    netlink::Socket,
    node::{
        ipvs, links,
        pod::{self, Root},
        resolver::Resolver,
        sockets,
    },
    rulebook::Rulebook,
};
use model::{
    check::Probe,
    net::{Address, Family, Protocol, is_link_local},
};
use tokio::time::sleep;
use wire::protocol::locate::{Answer, Question};

use super::check::connect::{self, BURST, PAUSE, Target};

/// The rules of a very large cluster take longer, and only add the endpoints that are out of date.
const RULES_PATIENCE: Duration = Duration::from_millis(1500);

pub fn locate(question: &Question) -> Result<Answer> {
    let Question { pod_address, hosts, port, is_for_dns, .. } = question;
    let protocol = if *is_for_dns { Protocol::Udp } else { Protocol::Tcp };
    let resolver = || -> Result<Resolver> {
        let root = question.pod_uid.as_ref().map_or_else(Root::of_node, |uid| Root::of_pod(uid, *pod_address))?;
        let read = |path| root.read(path).unwrap_or_default();
        Ok(Resolver::new(read("/etc/hosts"), &read("/etc/resolv.conf")))
    };
    let (addresses, failure) = match hosts.iter().find(|host| host.parse::<IpAddr>().is_err()) {
        _ if *is_for_dns => (resolver()?.servers(), None),
        Some(name) => {
            let resolver = resolver()?;
            let resolved = pod::in_network(*pod_address, || Ok(resolver.resolve(name)))?;
            (resolved.as_ref().cloned().unwrap_or_default(), resolved.err())
        }
        None => (pod::in_network(*pod_address, || Ok(hosts.iter().flat_map(|host| host.parse()).collect()))?, None),
    };
    // IPVS puts every Service's address on a dummy device.
    let links = links::read(&mut Socket::new())?.into_iter().filter(|link| !link.is_kind("dummy"));
    let node_addresses =
        links.flat_map(|link| link.addresses).map(|it| it.addr()).filter(|ip| !is_link_local(*ip)).collect();
    let ((sender, found), asked) =
        (mpsc::channel(), Vec::from_iter(addresses.iter().map(|&ip| Address { ip, port: *port })));
    thread::spawn(move || sender.send(targets(protocol, &asked)));
    let targets = found.recv_timeout(RULES_PATIENCE).ok().and_then(Result::ok).unwrap_or_default();
    let targets = targets.into_iter().map(|it| SocketAddr::new(it.ip, it.port)).collect();
    let is_unanswered = failure.as_ref().is_some_and(|failure| failure.is_unanswered);
    Ok(Answer { addresses, failure: failure.map(|failure| failure.reason), is_unanswered, node_addresses, targets })
}

/// Where kube-proxy's rules, or IPVS, send these addresses.
fn targets(protocol: Protocol, asked: &[Address]) -> io::Result<BTreeSet<Address>> {
    let virtual_services = ipvs::read()?;
    let served = virtual_services.iter().filter(|it| it.protocol == protocol as u8 && asked.contains(&it.address));
    let mut found: BTreeSet<_> = served.flat_map(|it| it.usable_servers()).map(|server| server.address).collect();
    for family in Family::BOTH.into_iter().filter(|family| asked.iter().any(|it| it.family() == *family)) {
        let Some(ports) = Rulebook::default().service_ports(family)? else { continue };
        let entries = ports
            .entries
            .iter()
            .filter_map(|(own, entry)| (*own == protocol).then_some(entry))
            .filter(|it| it.ip.is_some_and(|ip| asked.contains(&Address { ip, port: it.port })));
        found.extend(entries.filter_map(|it| ports.targets.get(&(it.service.clone(), it.port_name.clone()))).flatten());
    }
    Ok(found)
}

/// In TCP it sends no data. `announce` gets the source ports before any SYN leaves. It blocks.
pub fn connect(
    protocol: Protocol,
    pod: Option<IpAddr>,
    targets: &[Address],
    (limit, tests_mtu): (Duration, bool),
    announce: impl FnOnce(Vec<Probe>) + Send,
) -> Vec<Probe> {
    host::allow_many_descriptors();
    let from_here = |probe| Probe { from_pod: pod, ..probe };
    let connecting = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut probes = runtime.block_on(connect_all(protocol, targets, limit, |probes| {
            announce(probes.into_iter().map(from_here).collect())
        }))?;
        if tests_mtu {
            super::check::mtu::add_to(&mut probes);
        }
        Ok(probes)
    };
    let probes = pod::in_network(pod, connecting).unwrap_or_else(|error| {
        let failure = Some(format!("could not be made: {error:#}"));
        targets.iter().map(|it| Probe { failure: failure.clone(), is_undecided: true, ..Probe::new(*it) }).collect()
    });
    probes.into_iter().map(from_here).collect()
}

async fn connect_all(
    protocol: Protocol,
    targets: &[Address],
    limit: Duration,
    announce: impl FnOnce(Vec<Probe>),
) -> io::Result<Vec<Probe>> {
    let bound: Vec<_> = targets
        .iter()
        .map(|address| Target::remote(protocol, *address))
        .map(|target| (target, connect::bind(target)))
        .collect();
    let ports =
        bound.iter().map(|(target, bound)| (target.address, bound.as_ref().map_or(0, |(_, source)| source.port)));
    announce(ports.map(|(destination, source_port)| Probe { source_port, ..Probe::new(destination) }).collect());
    let mut tasks = Vec::new();
    for (number, (target, bound)) in bound.into_iter().enumerate() {
        tasks.push(tokio::spawn(async move {
            let (started_at, started) = (Some(Timestamp::now()), Instant::now());
            let (connection, stream) = connect::complete(target, bound, limit).await;
            let probe = connection.into_probe();
            (Probe { started_at, handshake: probe.failure.is_none().then(|| started.elapsed()), ..probe }, stream)
        }));
        // A pause after each keeps the handshakes' times apart, where they are few.
        if targets.len() <= BURST || number % BURST == 0 {
            sleep(PAUSE).await;
        }
    }
    let ended = futures::future::try_join_all(tasks).await?;
    let inside = sockets::connections(&mut Socket::new())?;
    let with_acceptor = |(probe, stream): (Probe, Option<tokio::net::TcpStream>)| {
        let own = stream.and_then(|stream| stream.local_addr().ok()).map(Address::from);
        let accepted_at = inside.iter().find(|it| Some(it.ends.destination) == own).map(|it| it.ends.source);
        Probe { accepted_at, ..probe }
    };
    Ok(ended.into_iter().map(with_acceptor).collect())
}
