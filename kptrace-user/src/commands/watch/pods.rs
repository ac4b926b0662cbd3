//! Turns a selection of pods into what the engine keeps, and into the addresses that the kernel looks for.

use std::{
    collections::{BTreeSet, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use kubernetes::Catalog;
use linux::{netlink::Socket, node::links};
use model::pod_selection::{End, PodQuery, SelectedPods};

/// One for each end that is asked about. `addresses` are those of each query.
pub fn selected(queries: &[PodQuery], addresses: &[BTreeSet<IpAddr>], catalog: Option<&Catalog>) -> Vec<SelectedPods> {
    let at = |end: End| {
        let own = queries.iter().zip(addresses).filter(|(query, _)| query.end == end);
        let addresses: BTreeSet<_> = own.flat_map(|(_, addresses)| addresses).copied().collect();
        let services = catalog.filter(|_| end != End::Client).map(|catalog| catalog.services_with(&addresses));
        SelectedPods { end, services: services.unwrap_or_default(), addresses }
    };
    let ends = [End::Client, End::Server, End::Either].into_iter();
    ends.filter(|end| queries.iter().any(|query| query.end == *end)).map(at).collect()
}

/// Every attempt that the engine would keep comes from one of these, or goes to one. Each end must have the attempt,
/// so the first is enough.
pub fn ends(selected: &[SelectedPods], catalog: Option<&Catalog>) -> HashSet<IpAddr> {
    let Some(pods) = selected.first() else { return HashSet::new() };
    let mut ends: HashSet<_> = pods.addresses.iter().copied().collect();
    // A `connect()` that finds no route has no source yet.
    ends.extend([IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()]);
    if pods.end != End::Client {
        let services = pods.services.iter().filter_map(|name| catalog?.services.get(name));
        ends.extend(services.flat_map(|service| &service.addresses).map(|(ip, _)| *ip));
        // NodePorts and host ports are on the node's addresses. IPVS puts every Service's on a dummy device.
        let links = links::read(&mut Socket::new()).into_iter().flatten().filter(|link| !link.is_kind("dummy"));
        ends.extend(links.flat_map(|link| link.addresses).map(|it| it.addr()).filter(|ip| !ip.is_loopback()));
    }
    ends
}
