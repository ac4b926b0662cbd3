//! What a node was looking for. Only with this does "it saw nothing" mean "nothing came".

use std::{collections::BTreeSet, net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;

use crate::net::{Address, Protocol, Tuple};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coverage {
    pub protocols: Vec<Protocol>,
    /// Selected on every address.
    pub ports: Vec<RangeInclusive<u16>>,
    pub addresses: BTreeSet<Address>,
    pub from: Vec<IpNet>,
    pub not_from: Vec<IpNet>,
    pub to: Vec<IpNet>,
    /// The node's own addresses.
    pub own: Vec<IpAddr>,
    /// The UDP ports on which it looks into tunnel packets.
    pub tunnel_ports: Vec<u16>,
}

impl Coverage {
    pub fn has_port(&self, port: u16) -> bool {
        self.ports.iter().any(|range| range.contains(&port))
    }

    pub fn selects(&self, tuple: Tuple) -> bool {
        (self.addresses.contains(&tuple.destination) || self.has_port(tuple.destination.port))
            && self.has_networks_for(tuple)
    }

    pub fn has_networks_for(&self, Tuple { source, destination }: Tuple) -> bool {
        let has = |networks: &[IpNet], ip| networks.iter().any(|network| network.contains(ip));
        (self.from.is_empty() || has(&self.from, &source.ip))
            && !has(&self.not_from, &source.ip)
            && (self.to.is_empty() || has(&self.to, &destination.ip))
    }
}
