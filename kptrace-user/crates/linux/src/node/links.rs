//! The node's devices and their addresses.

use std::io;

use ipnet::IpNet;
use model::{facts::node::Link, net::Family};
use netlink_bindings::{rt_addr, rt_link};
use smol_str::SmolStr;

use super::classifiers::program_name;
use crate::{
    netlink::{self, Attributes, Socket},
    probes::TunnelPorts,
};

/// The bindings do not describe a VXLAN device's data.
const IFLA_VXLAN_PORT: u16 = 15;
const IFLA_VXLAN_LOCAL: u16 = 4;
const IFLA_VXLAN_LOCAL6: u16 = 17;
const IFLA_VRF_TABLE: u16 = 1;

pub fn read(socket: &mut Socket) -> io::Result<Vec<Link>> {
    let request = rt_link::Request::new().op_getlink_dump(&rt_link::Ifinfomsg::new());
    let mut links = netlink::dump(socket, &request, |(header, attributes)| link(header, attributes))?;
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
        // On a point-to-point link, `address` is the peer's.
        let ip = attributes.get_local().or(attributes.get_address()).ok()?;
        Some((header.ifa_index, IpNet::new(ip, header.ifa_prefixlen).ok()?))
    })
}

/// Each VRF and each of its devices, by name, with the VRF's routing table.
pub fn vrf_tables(socket: &mut Socket) -> io::Result<Vec<(SmolStr, u32)>> {
    let request = rt_link::Request::new().op_getlink_dump(&rt_link::Ifinfomsg::new());
    netlink::dump(socket, &request, |(_, attributes)| {
        let info = Attributes(attributes.get_linkinfo().ok()?.get_buf());
        let sides =
            [(libc::IFLA_INFO_KIND, libc::IFLA_INFO_DATA), (libc::IFLA_INFO_SLAVE_KIND, libc::IFLA_INFO_SLAVE_DATA)];
        let (_, data) = sides.into_iter().find(|(kind, _)| info.text(*kind).as_deref() == Some("vrf"))?;
        Some((netlink::name(attributes.get_ifname().ok()?), info.nested(data).u32(IFLA_VRF_TABLE)?))
    })
}

fn link(header: rt_link::Ifinfomsg, attributes: rt_link::IterableLinkAttrs) -> Option<Link> {
    use rt_link::{LinkinfoDataMsg as Data, LinkinfoMemberDataMsg as MemberData};
    let info = attributes.get_linkinfo().ok();
    let kind = info.and_then(|info| info.get_kind().ok()).map(netlink::name);
    let data = info.and_then(|info| info.get_data().ok());
    let vxlan = info
        .filter(|_| kind.as_deref() == Some("vxlan"))
        .map(|info| Attributes(info.get_buf()).nested(libc::IFLA_INFO_DATA));
    let vxlan_port = || Some(u16::from_be_bytes(*vxlan?.bytes(IFLA_VXLAN_PORT)?.first_chunk()?));
    let vxlan_source = |family: Family, attribute| family.ip(vxlan?.bytes(attribute)?);
    let mac = Attributes(attributes.get_buf()).bytes(libc::IFLA_ADDRESS).filter(|bytes| bytes.len() == 6);
    Some(Link {
        index: header.ifi_index as u32,
        name: netlink::name(attributes.get_ifname().ok()?),
        is_up: header.ifi_flags & libc::IFF_UP as u32 != 0,
        addresses: Vec::new(),
        master: attributes.get_master().ok(),
        hairpin: match info.and_then(|info| info.get_slave_data().ok()) {
            Some(MemberData::Bridge(port)) => port.get_mode().ok().map(|mode| mode != 0),
            _ => None,
        },
        calls_iptables: matches!(&data, Some(Data::Bridge(bridge)) if bridge.get_nf_call_iptables().is_ok_and(|it| it != 0)),
        tunnel_port: match &data {
            Some(Data::Geneve(geneve)) => geneve.get_port().ok(),
            _ => vxlan_port(),
        },
        tunnel_source: vxlan_source(Family::Ipv4, IFLA_VXLAN_LOCAL).or(vxlan_source(Family::Ipv6, IFLA_VXLAN_LOCAL6)),
        mac: mac.map(self::mac),
        peer_namespace: attributes
            .get_link_netnsid()
            .ok()
            .filter(|_| matches!(kind.as_deref(), Some("veth" | "netkit"))),
        xdp_program: attributes.get_xdp().and_then(|xdp| xdp.get_prog_id()).ok().map(program_name),
        kind,
    })
}

pub fn mac(bytes: &[u8]) -> SmolStr {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":").into()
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
