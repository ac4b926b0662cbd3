//! Reads ipsets over netlink. Only a set that a rule uses is asked for, so its module is loaded already.

use std::{fmt::Write, io, net::IpAddr};

use model::net::Family;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::netlink::{self, Attributes, Writer};

const IPSET_CMD_LIST: u16 = 7;
const IPSET_CMD_GET_BYINDEX: u16 = 15;
const IPSET_ATTR_PROTOCOL: u16 = 1;
const IPSET_ATTR_SETNAME: u16 = 2;
const IPSET_ATTR_TYPENAME: u16 = 3;
const IPSET_ATTR_DATA: u16 = 7;
const IPSET_ATTR_ADT: u16 = 8;
const IPSET_ATTR_INDEX: u16 = 11;
// These are inside IPSET_ATTR_DATA.
const IPSET_ATTR_IP: u16 = 1;
const IPSET_ATTR_CIDR: u16 = 3;
const IPSET_ATTR_PORT: u16 = 4;
const IPSET_ATTR_PROTO: u16 = 7;
const IPSET_ATTR_CADT_FLAGS: u16 = 8;
const IPSET_ATTR_BITMASK: u16 = 12;
const IPSET_ATTR_NAME: u16 = 18;
const IPSET_ATTR_NETMASK: u16 = 20;
const IPSET_ATTR_IP2: u16 = 20;
const IPSET_ATTR_CIDR2: u16 = 21;
const IPSET_FLAG_NOMATCH: u32 = 4;

/// A rule refers to a set by its index.
pub fn name(index: u16) -> Option<String> {
    let mut name = None;
    let fill = |request: &mut Writer| {
        _ = request.bytes(IPSET_ATTR_INDEX | libc::NLA_F_NET_BYTEORDER as u16, &index.to_be_bytes())
    };
    ask(IPSET_CMD_GET_BYINDEX, 0, fill, |reply| name = reply.text(IPSET_ATTR_SETNAME).map(Into::into)).ok().and(name)
}

/// As `ipset save` prints it.
pub fn save(name: &str) -> Option<String> {
    let (mut text, mut kind) = (String::new(), String::new());
    let fill = |request: &mut Writer| _ = request.text(IPSET_ATTR_SETNAME, name);
    let read = ask(IPSET_CMD_LIST, libc::NLM_F_DUMP as u16, fill, |reply| {
        if let Some(name) = reply.text(IPSET_ATTR_TYPENAME) {
            let header = reply.nested(IPSET_ATTR_DATA);
            let netmask =
                header.bytes(IPSET_ATTR_NETMASK).and_then(|it| it.first()).map(|length| format!(" netmask {length}"));
            let mask = netmask.or(header.bytes(IPSET_ATTR_BITMASK).map(|_| " bitmask".into()));
            (text, kind) = (format!("create set {name}{}\n", mask.unwrap_or_default()), name.into());
        }
        for data in reply.nested(IPSET_ATTR_ADT).items() {
            let is_exception = data.be32(IPSET_ATTR_CADT_FLAGS).is_some_and(|flags| flags & IPSET_FLAG_NOMATCH != 0);
            _ = writeln!(
                text,
                "add set {}{}",
                member(&kind, data).unwrap_or("?".into()),
                if is_exception { " nomatch" } else { "" }
            );
        }
    });
    read.inspect_err(|error| log::info!("cannot read the ipset {name}: {error}")).ok().map(|()| text)
}

/// `kind` is such as `hash:ip,port,net`.
fn member(kind: &str, data: Attributes) -> Option<String> {
    let byte = |attribute| data.bytes(attribute)?.first().copied();
    let ip = |attribute| -> Option<IpAddr> {
        let of = |family: Family, inner| family.ip(data.nested(attribute).bytes(inner)?);
        of(Family::Ipv4, 1).or_else(|| of(Family::Ipv6, 2))
    };
    let mut addresses = [(IPSET_ATTR_IP, IPSET_ATTR_CIDR), (IPSET_ATTR_IP2, IPSET_ATTR_CIDR2)].into_iter();
    let parts = kind.split_once(':')?.1.split(',').map(|dimension| match dimension {
        "set" => data.text(IPSET_ATTR_NAME).map(Into::into),
        "ip" | "net" => {
            let (address, length) = addresses.next()?;
            Some(ip(address)?.to_string() + &byte(length).map(|length| format!("/{length}")).unwrap_or_default())
        }
        "port" => {
            let port = u16::from_be_bytes(*data.bytes(IPSET_ATTR_PORT)?.first_chunk()?);
            Some(byte(IPSET_ATTR_PROTO).map_or(port.to_string(), |protocol| format!("{protocol}:{port}")))
        }
        _ => None,
    });
    Some(parts.collect::<Option<Vec<String>>>()?.join(","))
}

/// The bindings do not describe ipset's messages.
fn ask(command: u16, flags: u16, fill: impl FnOnce(&mut Writer), mut each: impl FnMut(Attributes)) -> io::Result<()> {
    const HEADER: usize = size_of::<libc::nlmsghdr>();
    /// With netfilter's own, which holds the family.
    const HEADERS: usize = HEADER + 4;
    const PROTOCOL_VERSION: u8 = 7;
    let (socket, mut request) = (netlink::open_netfilter()?, vec![0; HEADERS]);
    fill(Writer(&mut request).bytes(IPSET_ATTR_PROTOCOL, &[PROTOCOL_VERSION]));
    let (length, kind) = (request.len() as u32, (libc::NFNL_SUBSYS_IPSET as u16) << 8 | command);
    let flags = flags | (libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
    request[..8].copy_from_slice(&[&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes()].concat());
    send(&socket, &request, SendFlags::empty())?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        // The kernel answers inside the call that asks, so there is no need to wait.
        let (received, _) = recv(&socket, &mut buffer, RecvFlags::empty())?;
        let mut rest = &buffer[..received];
        while let Some(&[a, b, c, d, low, high]) = rest.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let message = rest.get(..length).filter(|_| length >= HEADERS).ok_or(io::ErrorKind::InvalidData)?;
            if [libc::NLMSG_DONE, libc::NLMSG_ERROR].contains(&u16::from_ne_bytes([low, high]).into()) {
                let code = message[HEADER..].first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
                return if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(-code)) };
            }
            each(Attributes(&message[HEADERS..]));
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
