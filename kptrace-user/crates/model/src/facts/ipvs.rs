//! Facts about IPVS, which translates from a table of its own and not by rules.

use std::net::IpAddr;

use super::node::Link;
use crate::net::{Address, Protocol};

/// kube-proxy makes this device in IPVS mode, and gives it every Service's address.
pub const DEVICE: &str = "kube-ipvs0";

pub fn is_proxy_mode(links: &[Link]) -> bool {
    links.iter().any(|link| link.name == DEVICE)
}

#[derive(Clone, Debug, PartialEq)]
pub struct VirtualService {
    /// As in an IP header.
    pub protocol: u8,
    pub address: Address,
    pub scheduler: String,
    pub servers: Vec<Server>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub address: Address,
    /// At 0 it keeps its connections and gets no new ones.
    pub weight: u32,
    /// Whether it is reached by NAT, as all of kube-proxy's are, and not directly or by a tunnel.
    pub is_translated: bool,
}

impl VirtualService {
    /// Those that can get a new connection.
    pub fn usable_servers(&self) -> impl Iterator<Item = &Server> {
        self.servers.iter().filter(|server| server.weight > 0)
    }

    /// Why it takes no new connection, if it takes none.
    pub fn lack(&self) -> Option<String> {
        let (address, servers) = (self.address, self.servers.iter().map(|server| server.address));
        match self.usable_servers().next() {
            Some(_) => None,
            None if self.servers.is_empty() => Some(format!("IPVS's virtual service {address} has no server.")),
            None => Some(format!(
                "Every server of IPVS's virtual service {address} has weight 0: {}.",
                crate::text::list(servers)
            )),
        }
    }
}

/// What IPVS has for one destination.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Balancing {
    pub service: Option<VirtualService>,
    /// The node's other addresses of that family on which the port has a virtual service.
    pub elsewhere: Vec<IpAddr>,
}

impl Balancing {
    pub fn of(protocol: Protocol, destination: Address, table: &[VirtualService], links: &[Link]) -> Self {
        let on_port = table.iter().filter(|it| it.protocol == protocol as u8 && it.address.port == destination.port);
        let own = links.iter().filter(|link| link.name != DEVICE).flat_map(|link| &link.addresses);
        let is_other = |ip: &IpAddr| {
            *ip != destination.ip && ip.is_ipv4() == destination.ip.is_ipv4() && own.clone().any(|it| it.addr() == *ip)
        };
        Self {
            service: on_port.clone().find(|service| service.address == destination).cloned(),
            elsewhere: on_port.map(|service| service.address.ip).filter(is_other).collect(),
        }
    }
}
