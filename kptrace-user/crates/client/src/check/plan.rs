//! Decides who connects to what. It is pure.
//!
//! The nodes that have an agent form a ring, and each node's NodePorts are tried by the next two, so the work
//! grows linearly and one bad client does not condemn its neighbour. Each agent tries its own endpoints.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
};

use model::{
    check::{Offer, State, Verdict},
    net::{Address, Family},
};
use smol_str::SmolStr;

const CLIENTS: usize = 2;
/// A node without an agent does not say where it sent a SYN, so it takes several to tell it from one bad pod.
const REPEATS: usize = 8;
/// The repeats are fewer where they would come to more connections than this, from all clients.
const MAX_REPEATED: usize = 8192;

pub struct Node {
    pub name: SmolStr,
    /// Those that its Node lists.
    pub addresses: Vec<IpAddr>,
    pub has_agent: bool,
    /// Without an agent, what its twins say that it should serve.
    pub offers: Vec<Offer>,
}

/// Gives each node without an agent the NodePorts that the others have.
pub fn speak_for_the_absent(nodes: &mut [Node]) {
    let mut ports = BTreeMap::<u16, Offer>::new();
    for node in nodes.iter().filter(|node| node.has_agent) {
        for offer in node.offers.iter().filter(|offer| !offer.is_cluster_ip) {
            // Where NodePorts are served on other addresses than a Node lists, its twin's are not known.
            let is_listed = |family: &Family| {
                offer.destinations.iter().any(|it| it.family() == *family && node.addresses.contains(&it.ip))
            };
            let is_elsewhere =
                offer.served_on.as_ref().is_some_and(|nodes| !nodes.is_empty() && !nodes.contains(&node.name));
            let families: Vec<_> = offer.families.iter().copied().filter(|it| is_elsewhere || is_listed(it)).collect();
            if !families.is_empty() {
                let (port, service, served_on) = (offer.port, offer.service.clone(), offer.served_on.clone());
                ports.entry(port).or_insert(Offer { port, service, families, served_on, ..Offer::default() });
            }
        }
    }
    for node in nodes.iter_mut().filter(|node| !node.has_agent) {
        let offer = |twins: &Offer| {
            let (port, service) = (twins.port, twins.service.clone());
            if twins.served_on.as_ref().is_some_and(|nodes| !nodes.contains(&node.name)) {
                let verdict = Verdict::new(State::Ok, "As designed: the policy is Local, and no pod is on this node.");
                return Some(Offer { port, service, verdict: Some(verdict), ..Offer::default() });
            }
            let address = |family: &Family| node.addresses.iter().find(|ip| Family::of(**ip) == *family);
            let destinations: Vec<_> =
                twins.families.iter().filter_map(address).map(|&ip| Address { ip, port }).collect();
            (!destinations.is_empty()).then(|| Offer { port, service, destinations, ..Offer::default() })
        };
        node.offers = ports.values().filter_map(offer).collect();
    }
}

/// By client. An address is there once for each connection.
pub fn targets(nodes: &[Node]) -> HashMap<SmolStr, Vec<Address>> {
    let (ring, absent): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| node.has_agent);
    let node_ports = |node: &Node| -> Vec<Address> {
        node.offers.iter().filter(|offer| !offer.is_cluster_ip).flat_map(|offer| offer.destinations.clone()).collect()
    };
    let mut targets = HashMap::<_, Vec<_>>::new();
    for (place, node) in ring.iter().enumerate() {
        let cluster_ips = node.offers.iter().filter(|it| it.is_cluster_ip).flat_map(|it| it.destinations.clone());
        let endpoints = node.offers.iter().flat_map(|offer| &offer.endpoints).map(|it| it.address);
        targets.entry(node.name.clone()).or_default().extend(cluster_ips.chain(endpoints).collect::<HashSet<_>>());
        for client in clients_of(place, ring.len()) {
            targets.entry(ring[client].name.clone()).or_default().extend(node_ports(node));
        }
    }
    let once = CLIENTS * absent.iter().map(|node| node_ports(node).len()).sum::<usize>();
    let repeats = (MAX_REPEATED / once.max(1)).clamp(1, REPEATS);
    for (place, node) in absent.iter().enumerate() {
        for client in ring.iter().cycle().skip(place * CLIENTS).take(CLIENTS) {
            targets.entry(client.name.clone()).or_default().extend(node_ports(node).repeat(repeats));
        }
    }
    targets.retain(|_, addresses| !addresses.is_empty());
    targets
}

/// The places in a ring of `size` from which the one at `place` is tried.
pub fn clients_of(place: usize, size: usize) -> impl Iterator<Item = usize> {
    (1..size.min(CLIENTS + 1)).map(move |step| (place + step) % size)
}
