//! Sockets, from the kernel's socket diagnostics.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
};

use netlink_bindings::inet_diag::{Msg, ReqV2, Request};

use crate::{
    facts::node::Listener,
    net::{Address, Family, SocketId, Tuple},
    netlink::{self, Attributes, Socket},
};

const ESTABLISHED: u32 = 1 << 1;
/// Also the state of a UDP socket that has no peer.
const CLOSED: u32 = 1 << 7;
const LISTEN: u32 = 1 << 10;
/// From ESTABLISHED to NEW_SYN_RECV, less the two that have no peer.
const WITH_PEER: u32 = 0x1ffe & !(CLOSED | LISTEN);
const IPV6_ONLY: u16 = 11;

/// A TCP socket that has a peer.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub socket: SocketId,
    /// The source is this node's end.
    pub ends: Tuple,
}

/// Those of the namespace that `socket` is in.
pub fn listeners(socket: &mut Socket) -> io::Result<Vec<Listener>> {
    dump(socket, libc::IPPROTO_TCP, LISTEN, listener)
}

/// The UDP sockets that take datagrams from anyone.
pub fn udp_listeners(socket: &mut Socket) -> io::Result<Vec<Listener>> {
    dump(socket, libc::IPPROTO_UDP, CLOSED, listener)
}

fn listener(address: Address, message: &Msg, attributes: Attributes) -> Option<Listener> {
    Some(Listener {
        socket: SocketId(message.inode.into()),
        address,
        is_ipv6_only: attributes.bytes(IPV6_ONLY).is_some_and(|flag| flag != [0]),
        queued: message.rqueue,
        backlog: message.wqueue,
    })
}

/// Those that are opening or closing too. Such a one may belong to no process, and its id is then 0.
pub fn connections(socket: &mut Socket) -> io::Result<Vec<Connection>> {
    dump(socket, libc::IPPROTO_TCP, WITH_PEER, |own, message, _| {
        let peer = own.family().ip(&message.sockid.dst)?.to_canonical();
        let ends = Tuple {
            source: Address { ip: own.ip.to_canonical(), ..own },
            destination: Address { ip: peer, port: message.sockid.dport() },
        };
        Some(Connection { socket: SocketId(message.inode.into()), ends })
    })
}

/// A translated connection has no socket on the node, only a conntrack entry.
pub fn established(socket: &mut Socket, port: u16) -> io::Result<usize> {
    let own = dump(socket, libc::IPPROTO_TCP, ESTABLISHED, |address, _, _| (address.port == port).then_some(()))?.len();
    let original = format!("dport={port}");
    let is_to_port = |line: &String| {
        line.contains(" ESTABLISHED ") && line.split(' ').find(|word| word.starts_with("dport=")) == Some(&original)
    };
    let tracked = File::open("/proc/net/nf_conntrack")
        .map(|file| BufReader::new(file).lines().map_while(Result::ok).filter(is_to_port).count());
    Ok(own.max(tracked.unwrap_or(0)))
}

/// The request is the same for each protocol, but for its number in the header.
fn dump<T>(
    socket: &mut Socket,
    protocol: i32,
    states: u32,
    keep: impl Fn(Address, &Msg, Attributes) -> Option<T>,
) -> io::Result<Vec<T>> {
    let mut kept = Vec::new();
    for family in Family::BOTH {
        let header = ReqV2 { family: family.number(), protocol: protocol as u8, states, ..Default::default() };
        kept.extend(netlink::dump(socket, &Request::new().op_tcp_diag_dump(&header), |(message, attributes)| {
            let address = Address { ip: family.ip(&message.sockid.src)?, port: message.sockid.sport() };
            keep(address, &message, Attributes(attributes.get_buf()))
        })?);
    }
    Ok(kept)
}
