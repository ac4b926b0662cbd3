//! Whether this process is in a container's own network namespace, from which the node cannot be seen.

use model::{
    facts::node::Link,
    net::{Family, Protocol},
    text,
};

use super::links;
use crate::{netlink::Socket, rulebook::Rulebook};

pub const REMEDY: &str =
    "Use the node's: hostNetwork: true in a pod, --network host in Docker, or kubectl debug node/NAME";

/// Why this looks like a container's namespace, if it does.
pub fn evidence(links: &[Link]) -> Option<String> {
    let devices = container_devices(links)?;
    // A node that is itself a container, as kind makes them, has no other device until its first pod.
    Rulebook::default().proxies(Protocol::Tcp, Family::Ipv4).unwrap_or_default().is_empty().then(|| {
        format!(
            "this looks like a container's own network namespace (no device but {}, and no rules of kube-proxy's), \
             so the node's traffic and rules are out of sight",
            text::list(devices)
        )
    })
}

pub fn warn_if_inside() {
    if let Some(evidence) = links::read(&mut Socket::new()).ok().as_deref().and_then(evidence) {
        log::warn!("{evidence}. {REMEDY}");
    }
}

/// All the devices that are up, if each is of a kind that runtimes give to containers and has an
/// address. The node's end of a pod's link has none, or only a link-local one.
fn container_devices(links: &[Link]) -> Option<Vec<&str>> {
    let is_containers = |link: &&Link| {
        let has_address = link.addresses.iter().any(|address| match address.addr() {
            std::net::IpAddr::V4(ip) => !ip.is_link_local(),
            std::net::IpAddr::V6(ip) => !ip.is_unicast_link_local(),
        });
        has_address && (link.peer_namespace.is_some() || link.is_kind("ipvlan") || link.is_kind("macvlan"))
    };
    let up: Vec<_> = links.iter().filter(|link| link.is_up && link.name != "lo").collect();
    (!up.is_empty() && up.iter().all(is_containers)).then(|| up.iter().map(|link| link.name.as_str()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(name: &str, kind: Option<&str>, address: &str) -> Link {
        let peer_namespace = (kind == Some("veth")).then_some(0);
        let addresses = vec![address.parse().unwrap()];
        Link {
            name: name.into(),
            kind: kind.map(Into::into),
            is_up: true,
            addresses,
            peer_namespace,
            ..Link::default()
        }
    }

    #[test]
    fn only_a_namespace_of_nothing_but_addressed_veths_is_a_containers() {
        let (lo, eth0) = (link("lo", None, "127.0.0.1/8"), link("eth0", Some("veth"), "10.32.2.2/24"));
        let fallback_tunnel = Link { is_up: false, ..link("tunl0", Some("ipip"), "10.0.0.1/32") };
        assert_eq!(container_devices(&[lo.clone(), eth0.clone(), fallback_tunnel]), Some(vec!["eth0"]));
        assert_eq!(container_devices(&[lo.clone(), link("ens3", None, "192.168.1.5/24")]), None);
        assert_eq!(container_devices(&[eth0, link("cali12", Some("veth"), "fe80::1/64")]), None);
        assert_eq!(container_devices(&[lo]), None);
    }
}
