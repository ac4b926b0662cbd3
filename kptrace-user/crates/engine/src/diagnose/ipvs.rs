//! What IPVS did with a SYN. It takes one at the end of INPUT, and sends it on through OUTPUT.

use model::{
    event::{IcmpMeaning, Place},
    facts::ipvs::{self, Balancing, VirtualService},
    net::Hook,
    report::{Direction, Ipvs},
};

use super::case::Case;
use crate::attempt::PacketDrop;

impl<'a> Case<'a> {
    /// IPVS's table, where kube-proxy is in that mode. A change of mode can leave its device behind.
    pub fn balancing(&self) -> Option<&'a Balancing> {
        let is_in_use = ipvs::is_proxy_mode(self.links()) && self.entry().is_none();
        is_in_use.then(|| self.facts.balancing(self.destination()))?
    }

    pub fn virtual_service(&self) -> Option<&'a VirtualService> {
        let balancing =
            if self.was_taken_in_input() { self.facts.balancing(self.destination()) } else { self.balancing() };
        balancing?.service.as_ref()
    }

    /// The virtual service that chose where the SYN went.
    pub fn balancer(&self) -> Option<&'a VirtualService> {
        let target = self.transmission.dnat.filter(|_| self.translation.is_none())?;
        let service = self.virtual_service()?;
        (self.was_taken_in_input() || service.servers.iter().any(|server| server.address == target)).then_some(service)
    }

    /// The virtual service that had no server for the SYN, where no rule is known to have come first.
    pub fn refuser(&self, dropped: PacketDrop) -> Option<&'a VirtualService> {
        let is_in_reach = dropped.is_on_node()
            && dropped.direction() == Direction::Request
            && self.transmission.dnat.is_none()
            && matches!(dropped.hook(), None | Some(Hook::Input | Hook::Output));
        // IPVS answers, unless the kernel's limit on ICMP errors is reached.
        let is_unrivalled =
            self.is_port_unreachable() || self.transmission.reply.is_empty() && self.suspects.findings.is_empty();
        (is_in_reach && is_unrivalled && !self.is_verdict_traced())
            .then(|| self.virtual_service().filter(|service| service.lack().is_some()))?
    }

    pub fn is_port_unreachable(&self) -> bool {
        self.transmission.icmp_error() == Some(IcmpMeaning::PortUnreachable)
    }

    pub fn ipvs(&self) -> Option<Ipvs> {
        let service = self.balancer().or_else(|| self.refuser(self.netfilter_drop()?))?;
        Some(Ipvs {
            virtual_service: service.address,
            scheduler: service.scheduler.clone(),
            server: self.transmission.dnat,
        })
    }

    fn was_taken_in_input(&self) -> bool {
        let places = self.transmission.request.bare().map(|seen| &seen.place);
        places
            .clone()
            .zip(places.skip(1))
            .any(|pair| pair == (&Place::Entered(Hook::Input), &Place::Entered(Hook::Output)))
    }
}
