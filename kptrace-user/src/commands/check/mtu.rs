//! Tests the MTU on the way to the peers that have accepted a connection.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use linux::node::path_mtu;
use model::check::{PathMtu, Probe};

/// It blocks.
pub fn measure(peers: impl Iterator<Item = IpAddr>) -> BTreeMap<IpAddr, PathMtu> {
    let measured = path_mtu::measure(peers.collect::<BTreeSet<_>>());
    measured
        .inspect_err(|error| log::warn!("cannot send ICMP echoes, which needs CAP_NET_RAW: {error}"))
        .unwrap_or_default()
}

pub fn add_to(probes: &mut [Probe]) {
    let measured = measure(probes.iter().filter(|probe| probe.failure.is_none()).map(|probe| probe.destination.ip));
    for probe in probes.iter_mut().filter(|probe| probe.failure.is_none()) {
        probe.mtu = measured.get(&probe.destination.ip).copied();
    }
}
