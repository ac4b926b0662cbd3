//! The node's devices and their addresses. The numbers are those of `if_link.h`.

use std::io;

use ipnet::IpNet;
use model::{facts::node::Link, net::Family};
use netlink_bindings::{rt_addr, rt_link};

use super::classifiers::program_name;
use crate::{
    netlink::{self, Attributes, Socket},
    probes::TunnelPorts,
};

const NAME: u16 = 3;
const MASTER: u16 = 10;
const LINK_INFO: u16 = 18;
const PEER_NAMESPACE: u16 = 37;
const XDP: u16 = 43;

pub fn read(socket: &mut Socket) -> io::Result<Vec<Link>> {
    let request = rt_link::Request::new().op_getlink_dump(&rt_link::Ifinfomsg::new());
    let mut links =
        netlink::dump(socket, &request, |(header, attributes)| link(header, Attributes(attributes.get_buf())))?;
    for (index, address) in addresses(socket)? {
        if let Some(link) = links.iter_mut().find(|link| link.index == index) {
            link.addresses.push(address);
        }
    }
    Ok(links)
}

/// Each with its device's index.
pub fn addresses(socket: &mut Socket) -> io::Result<Vec<(u32, IpNet)>> {
    let request = rt_addr::Request::new().op_getaddr_dump(&rt_addr::Ifaddrmsg::new());
    netlink::dump(socket, &request, |(header, attributes)| {
        let attributes = Attributes(attributes.get_buf());
        // On a point-to-point link the first attribute is the peer's, and the second the node's.
        let ip = Family::from_number(header.ifa_family)?.ip(attributes.bytes(2).or(attributes.bytes(1))?)?;
        Some((header.ifa_index, IpNet::new(ip, header.ifa_prefixlen).ok()?))
    })
}

fn link(header: rt_link::Ifinfomsg, attributes: Attributes) -> Option<Link> {
    let info = attributes.nested(LINK_INFO);
    let (kind, data) = (info.text(1), info.nested(2));
    let port = |number| Some(u16::from_be_bytes(*data.bytes(number)?.first_chunk()?));
    let as_bridge_port = info.text(4).filter(|master| master == "bridge").map(|_| info.nested(5));
    Some(Link {
        index: header.ifi_index as u32,
        name: attributes.text(NAME)?.into(),
        is_up: header.ifi_flags & libc::IFF_UP as u32 != 0,
        addresses: Vec::new(),
        master: attributes.u32(MASTER),
        hairpin: as_bridge_port.and_then(|port| Some(port.bytes(4)? != [0])),
        calls_iptables: kind.as_deref() == Some("bridge") && data.bytes(36).is_some_and(|flag| flag != [0]),
        tunnel_port: match kind.as_deref() {
            Some("vxlan") => port(15),
            Some("geneve") => port(5),
            _ => None,
        },
        peer_namespace: attributes
            .u32(PEER_NAMESPACE)
            .filter(|_| matches!(kind.as_deref(), Some("veth" | "netkit")))
            .map(|id| id as i32),
        xdp_program: attributes.nested(XDP).u32(4).map(program_name),
        kind: kind.map(Into::into),
    })
}

/// The ports of the node's own tunnels, then the usual ones, for a tunnel that is made later.
pub fn tunnel_ports(links: &[Link]) -> TunnelPorts {
    let ports = |kind: &str, usual: &[u16], room: usize| {
        let mut ports = Vec::new();
        for port in links
            .iter()
            .filter(|link| link.is_kind(kind))
            .filter_map(|link| link.tunnel_port)
            .chain(usual.iter().copied())
        {
            if !ports.contains(&port) && ports.len() < room {
                ports.push(port);
            }
        }
        ports
    };
    TunnelPorts { vxlan: ports("vxlan", &[8472, 4789, 6784], 4), geneve: ports("geneve", &[6081], 2) }
}
