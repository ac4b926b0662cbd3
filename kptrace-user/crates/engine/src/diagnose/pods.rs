//! Names the pods of this node that no EndpointSlice names: a client, or the pod behind a hostPort.

use std::net::IpAddr;

use model::{
    event::{Device, Place},
    facts::node::{Link, WiredPod, Wiring},
    net::{Family, is_link_local},
    report::{Pod, Scope},
};

use super::case::Case;

pub fn client(case: &Case) -> Option<Pod> {
    let ip = case.client().ip;
    match client_device(case) {
        Some(device) => named(case, device, ip),
        None => client_wiring(case).and_then(|_| by_address(case, ip)),
    }
}

/// "pod front (10.32.1.2)", or "the pod 10.32.1.2".
pub fn client_name(case: &Case) -> String {
    let ip = case.client().ip;
    client(case).map_or_else(|| format!("the pod {ip}"), |pod| format!("pod {} ({ip})", pod.name.name))
}

/// The pod's device by which the SYN came to the node.
pub fn client_device(case: &Case) -> Option<u32> {
    let first =
        case.transmission.request.on_node().next().filter(|it| it.place == Place::Received && it.tunnel.is_none())?;
    of_pod(case, first.input.as_ref()?)
}

/// The pod's device by which the SYN left the node.
pub fn target_device(case: &Case) -> Option<u32> {
    let last =
        case.transmission.request.on_node().rfind(|it| it.place == Place::Sent).filter(|it| it.tunnel.is_none())?;
    of_pod(case, last.output.as_ref()?)
}

pub fn target(case: &Case) -> Option<Pod> {
    let ip = case.target().ip;
    match target_device(case) {
        Some(device) => named(case, device, ip),
        None if case.transmission.dnat.is_some() && case.packet_drop().is_some() => by_address(case, ip),
        None => None,
    }
}

/// Whether it is a pod's device, or a bridge of nothing else.
pub fn is_toward_pods(case: &Case, link: &Link) -> bool {
    let mut ports = case.links().into_iter().flatten().filter(|port| port.master == Some(link.index)).peekable();
    link.leads_to_pod() || ports.peek().is_some() && ports.all(Link::leads_to_pod)
}

/// For a `connect()` that failed before it had a source.
pub fn address_of_client(case: &Case) -> Option<IpAddr> {
    let is_usable = |ip: &IpAddr| Family::of(*ip) == case.family() && !ip.is_loopback() && !is_link_local(*ip);
    client_wiring(case)?.addresses.iter().copied().find(is_usable)
}

/// The namespaces on this node that have an address. `None` if they are not known.
pub fn with_address<'a>(case: &Case<'a>, ip: IpAddr) -> Option<impl Iterator<Item = &'a WiredPod> + use<'a>> {
    let pods = case.lenient_with_old_recordings().facts.unconfirmed().wired_pods(()).known()?;
    Some(pods.iter().filter(move |pod| pod.wiring.addresses.contains(&ip)))
}

/// That of the pod in which the attempt failed.
pub fn wiring<'a>(case: &Case<'a>) -> Option<&'a Wiring> {
    case.facts.wiring(case.assessment.in_pod.as_ref()?.namespace).known()?.as_ref()
}

fn client_wiring<'a>(case: &Case<'a>) -> Option<&'a Wiring> {
    case.assessment.in_pod.as_ref().filter(|pod| pod.scope == Scope::ClientPod).and_then(|_| wiring(case))
}

fn of_pod(case: &Case, device: &Device) -> Option<u32> {
    let links = (!case.is_predicted() && !case.is_in_pod).then(|| case.facts.for_detail().links(()).known())??;
    links.iter().any(|link| link.index == device.index && link.leads_to_pod()).then_some(device.index)
}

fn by_address(case: &Case, ip: IpAddr) -> Option<Pod> {
    let mut holders = (!case.is_predicted() && !case.is_in_pod).then(|| with_address(&case.for_detail(), ip))??;
    named(case, holders.next().filter(|_| holders.next().is_none())?.device, ip)
}

fn named(case: &Case, device: u32, ip: IpAddr) -> Option<Pod> {
    let name = case.facts.recent().pod_at((device, ip)).known()?.clone()?;
    Some(Pod { name, node: Some(case.node_name().clone()) })
}
