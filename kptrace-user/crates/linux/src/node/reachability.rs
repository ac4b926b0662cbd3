//! Finds the network namespaces whose routes do not reach a selected address. A `connect()` there fails before it makes a packet.

use std::{collections::HashSet, fs::File, io, net::IpAddr};

use model::net::{Family, Namespace, is_link_local};
use netlink_bindings::rt_route;

use super::{links, namespaces};
use crate::netlink::{self, Socket};

/// Addresses for documentation, which only a default route covers.
const ELSEWHERE: [IpAddr; 2] = [
    IpAddr::V4(std::net::Ipv4Addr::new(203, 0, 113, 254)),
    IpAddr::V6(std::net::Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1)),
];

/// What should be reachable.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Targets {
    pub addresses: Vec<IpAddr>,
    /// Whether a port is selected on every address, which takes a default route.
    pub is_any: bool,
}

pub type Unreachable = HashSet<(Namespace, Family)>;

pub fn of_node(targets: &Targets) -> io::Result<Unreachable> {
    let namespace = namespaces::at(namespaces::OWN)?;
    Ok(families_without_route(targets)?.into_iter().map(|family| (namespace, family)).collect())
}

/// A pod that ends meanwhile is left out.
pub fn of_pods(targets: &Targets) -> io::Result<Unreachable> {
    let of_pod = |path: &str| {
        let families = namespaces::enter(&File::open(path)?, || families_without_route(targets))?;
        namespaces::at(path).map(|namespace| families.into_iter().map(move |family| (namespace, family)))
    };
    let pods = namespaces::wired_pods(&mut Socket::new())?;
    Ok(pods.iter().flat_map(|pod| of_pod(&pod.wiring.path)).flatten().collect())
}

/// Only a family in which this thread's namespace has an address counts.
fn families_without_route(targets: &Targets) -> io::Result<Vec<Family>> {
    let socket = &mut Socket::new();
    let own: Vec<_> = links::addresses(socket)?.into_iter().map(|(_, address)| address.addr()).collect();
    let is_in_use =
        |family: &Family| own.iter().any(|ip| Family::of(*ip) == *family && !ip.is_loopback() && !is_link_local(*ip));
    let all = || targets.addresses.iter().chain(ELSEWHERE.iter().filter(|_| targets.is_any));
    let lacks_route = |family: &Family| all().any(|ip| Family::of(*ip) == *family && is_refused(socket, *ip));
    Ok(Family::BOTH.into_iter().filter(is_in_use).filter(lacks_route).collect())
}

/// Asks as `ip route get` does, which costs the same however many routes there are.
fn is_refused(socket: &mut Socket, ip: IpAddr) -> bool {
    let (rtm_family, rtm_dst_len) = (Family::of(ip).number(), if ip.is_ipv4() { 32 } else { 128 });
    let mut request =
        rt_route::Request::new().op_getroute_do(&rt_route::Rtmsg { rtm_family, rtm_dst_len, ..Default::default() });
    request.encode().push_dst(ip);
    let refusals = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EINVAL, libc::EACCES];
    netlink::dump(socket, &request, |_| Some(()))
        .is_err_and(|error| refusals.into_iter().any(|code| io::Error::from_raw_os_error(code).kind() == error.kind()))
}
