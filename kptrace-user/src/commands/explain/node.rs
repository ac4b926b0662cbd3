//! What the live node knows besides its rules: addresses, routes, sockets and forwarding.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::{Mutex, PoisonError},
};

use engine::diagnose::routing::{self, Choice, Question};
use ipnet::IpNet;
use linux::{
    netlink::Socket,
    node::{self, links, routes, sockets},
};
use model::{
    facts::{
        ipvs::VirtualService,
        node::{Link, Listener, RouteKind, Routing},
    },
    net::{Family, Mark},
};
use smol_str::SmolStr;

pub struct Node {
    pub name: SmolStr,
    pub links: Vec<Link>,
    pub listeners: Vec<Listener>,
    pub virtual_services: Vec<VirtualService>,
    /// Each endpoint's routes are read when it is first asked about.
    routes: Mutex<HashMap<IpAddr, Option<Routing>>>,
}

/// What routing does with a packet.
pub enum Way<'a> {
    Local,
    /// By a device, if the route has just one.
    Out(Option<&'a Link>),
    /// With the kind of route that refuses it, if there is one.
    Nowhere(Option<&'static str>),
}

impl Node {
    pub fn read() -> io::Result<Self> {
        let socket = &mut Socket::new();
        let (links, listeners) = (links::read(socket)?, sockets::listeners(socket)?);
        Ok(Self {
            name: host::name(),
            links,
            listeners,
            virtual_services: node::ipvs::read()?,
            routes: Mutex::default(),
        })
    }

    pub fn link_with(&self, ip: IpAddr) -> Option<&Link> {
        self.links.iter().find(|link| link.addresses.iter().any(|address| address.addr() == ip))
    }

    /// The address that outside clients would use: one that is served, on the device of the default route.
    pub fn main_address(&self, family: Family, served: Option<&[IpNet]>) -> Option<IpAddr> {
        let uplink = match self.way(unspecified(family), far_away(family), Mark(0), "lo") {
            Way::Out(Some(link)) => Some(link.index),
            _ => None,
        };
        let links = self.links.iter().filter(|link| link.is_up && link.name != "lo");
        let addresses = links.flat_map(|link| link.addresses.iter().map(move |address| (link, address.addr())));
        let is_link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let best =
            addresses.filter(|(_, ip)| Family::of(*ip) == family && !is_link_local(ip)).min_by_key(|(link, ip)| {
                let is_served = served.is_none_or(|served| served.iter().any(|network| network.contains(ip)));
                let is_inner = link.is_tunnel() || link.is_kind("bridge") || link.is_kind("dummy");
                (!is_served, Some(link.index) != uplink, is_inner)
            });
        best.map(|(_, ip)| ip)
    }

    pub fn way(&self, from: IpAddr, to: IpAddr, mark: Mark, input: &str) -> Way<'_> {
        let mut known = self.routes.lock().unwrap_or_else(PoisonError::into_inner);
        let routing = known.entry(to).or_insert_with(|| routes::covering(&mut Socket::new(), to).ok());
        match routing.as_ref().and_then(|routing| routing::choose(routing, &Question { from, to, mark, input })) {
            Some(Choice::Route(_, route)) => match route.kind {
                RouteKind::Local => Way::Local,
                RouteKind::Refuse(refusal) => Way::Nowhere(Some(refusal.name())),
                _ => Way::Out(self.links.iter().find(|link| Some(link.index) == route.device)),
            },
            Some(Choice::RuleRefuses(_, refusal)) => Way::Nowhere(Some(refusal.name())),
            Some(Choice::Nothing) => Way::Nowhere(None),
            None if self.link_with(to).is_some() => Way::Local,
            None => Way::Out(None),
        }
    }
}

/// Stands for an address that is not known.
pub fn unspecified(family: Family) -> IpAddr {
    if family == Family::Ipv4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// An address that is reserved for documentation, so that only a default route covers it.
fn far_away(family: Family) -> IpAddr {
    match family {
        Family::Ipv4 => Ipv4Addr::new(203, 0, 113, 1).into(),
        Family::Ipv6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).into(),
    }
}
