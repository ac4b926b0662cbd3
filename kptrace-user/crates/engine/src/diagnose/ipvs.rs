//! What IPVS did with a SYN. It takes one at the end of INPUT, and sends it on through OUTPUT.

use model::{
    event::{IcmpMeaning, Place},
    facts::ipvs::{self, Balancing, VirtualService},
    net::Hook,
    report::{Direction, Ipvs},
};

use super::case::Case;
use crate::attempt::PacketDrop;

/// IPVS's table, where kube-proxy is in that mode. A change of mode can leave its device behind.
pub fn balancing<'a>(case: &Case<'a>) -> Option<&'a Balancing> {
    let is_in_use = ipvs::is_proxy_mode(case.links()?) && case.entry().is_none();
    is_in_use.then(|| case.facts.balancing(case.destination()).known())?
}

pub fn virtual_service<'a>(case: &Case<'a>) -> Option<&'a VirtualService> {
    let balancing =
        if was_taken_in_input(case) { case.facts.balancing(case.destination()).known() } else { balancing(case) };
    balancing?.service.as_ref()
}

/// The virtual service that chose where the SYN went.
pub fn balancer<'a>(case: &Case<'a>) -> Option<&'a VirtualService> {
    let target = case.transmission.dnat.filter(|_| case.translation.is_none())?;
    let service = virtual_service(case)?;
    (was_taken_in_input(case) || service.servers.iter().any(|server| server.address == target)).then_some(service)
}

/// The virtual service that had no server for the SYN, where no rule is known to have come first.
pub fn refuser<'a>(case: &Case<'a>, dropped: PacketDrop) -> Option<&'a VirtualService> {
    let is_in_reach = dropped.is_on_node()
        && dropped.direction() == Direction::Request
        && case.transmission.dnat.is_none()
        && matches!(dropped.hook(), None | Some(Hook::Input | Hook::Output));
    // IPVS answers, unless the kernel's limit on ICMP errors is reached.
    let is_unrivalled = is_port_unreachable(case) || case.transmission.reply.is_empty() && case.suspects.all.is_empty();
    (is_in_reach && is_unrivalled && !case.is_verdict_traced())
        .then(|| virtual_service(case).filter(|service| service.lack().is_some()))?
}

pub fn is_port_unreachable(case: &Case) -> bool {
    case.transmission.icmp_error() == Some(IcmpMeaning::PortUnreachable)
}

pub fn for_report(case: &Case) -> Option<Ipvs> {
    let service = balancer(case).or_else(|| refuser(case, case.netfilter_drop()?))?;
    Some(Ipvs {
        virtual_service: service.address,
        scheduler: service.scheduler.clone(),
        server: case.transmission.dnat,
    })
}

fn was_taken_in_input(case: &Case) -> bool {
    let places = case.transmission.request.bare().map(|seen| &seen.place);
    places.clone().zip(places.skip(1)).any(|pair| pair == (&Place::Entered(Hook::Input), &Place::Entered(Hook::Output)))
}
