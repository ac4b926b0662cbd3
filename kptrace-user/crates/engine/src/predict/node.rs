//! What the live node knows besides its rules: addresses, routes, sockets and forwarding.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use model::{
    facts::{
        Facts,
        ipvs::VirtualService,
        node::{Link, Listener, RouteKind},
    },
    net::{Family, Mark, is_link_local},
};
use smol_str::SmolStr;

use crate::diagnose::routing::{self, Choice, Question};

pub struct Node {
    pub name: SmolStr,
    pub links: Vec<Link>,
    pub listeners: Vec<Listener>,
    pub virtual_services: Vec<VirtualService>,
}

/// What routing does with a packet.
#[derive(PartialEq)]
pub enum Way<'a> {
    Local,
    /// By a device, if the route has just one.
    Out(Option<&'a Link>),
    Nowhere,
}

impl Node {
    pub fn link_with(&self, ip: IpAddr) -> Option<&Link> {
        self.links.iter().find(|link| link.addresses.iter().any(|address| address.addr() == ip))
    }

    /// The address that outside clients would use: one that is served, on the device of the default route.
    pub fn main_address(&self, facts: Facts, family: Family, served: Option<&[IpNet]>) -> Option<IpAddr> {
        let uplink = self.link_toward(facts, far_away(family)).map(|link| link.index);
        let links = self.links.iter().filter(|link| link.is_up && link.name != "lo");
        let addresses = links.flat_map(|link| link.addresses.iter().map(move |address| (link, address.addr())));
        let best =
            addresses.filter(|(_, ip)| Family::of(*ip) == family && !is_link_local(*ip)).min_by_key(|(link, ip)| {
                let is_served = served.is_none_or(|served| served.iter().any(|network| network.contains(ip)));
                let is_inner = link.is_tunnel() || link.is_kind("bridge") || link.is_kind("dummy");
                (!is_served, Some(link.index) != uplink, is_inner)
            });
        best.map(|(_, ip)| ip)
    }

    /// The device that a client's packets come in by, unless only the default route leads to that client.
    pub fn inner_link_toward(&self, facts: Facts, client: IpAddr) -> Option<&Link> {
        let uplink = self.link_toward(facts, far_away(Family::of(client)));
        self.link_toward(facts, client).filter(|link| Some(*link) != uplink)
    }

    fn link_toward(&self, facts: Facts, to: IpAddr) -> Option<&Link> {
        let question = Question { from: unspecified(Family::of(to)), to, mark: Mark(0), input: "lo" };
        if let Way::Out(link) = self.way(facts, &question) { link } else { None }
    }

    pub fn way(&self, facts: Facts, question: &Question) -> Way<'_> {
        match facts.routing(question.to).known().and_then(|routing| routing::choose(routing, question)) {
            Some(Choice::Route(_, route)) => match route.kind {
                RouteKind::Local => Way::Local,
                RouteKind::Refuse(_) => Way::Nowhere,
                _ => Way::Out(self.links.iter().find(|link| Some(link.index) == route.device)),
            },
            Some(Choice::RuleRefuses(..) | Choice::Nothing) => Way::Nowhere,
            None if self.link_with(question.to).is_some() => Way::Local,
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
