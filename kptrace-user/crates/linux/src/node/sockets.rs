//! Sockets, from the kernel's socket diagnostics, or from `/proc` where asking those would load a module.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, BufRead, BufReader},
};

use model::{
    facts::node::Listener,
    net::{Address, Family, Protocol, SocketId, Tuple},
};
use netlink_bindings::inet_diag::{Msg, ReqV2, Request};

use super::{
    modules::{TCP_DIAG, UDP_DIAG},
    socket_tables,
};
use crate::netlink::{self, Attributes, Socket};

const ESTABLISHED: u32 = 1 << 1;
/// Also the state of a UDP socket that has no peer.
const CLOSED: u32 = 1 << 7;
const LISTEN: u32 = 1 << 10;
/// From ESTABLISHED to NEW_SYN_RECV, less the two that have no peer.
const WITH_PEER: u32 = 0x1ffe & !(CLOSED | LISTEN);
/// The bindings take this byte for a flag without a value.
const INET_DIAG_SKV6ONLY: u16 = 11;
const INET_DIAG_SKMEMINFO: u16 = 7;
const SK_MEMINFO_DROPS: usize = libc::SK_MEMINFO_DROPS as usize;

/// A TCP socket that has a peer.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub socket: SocketId,
    /// The source is this node's end.
    pub ends: Tuple,
}

/// Those of the namespace that `socket` is in.
pub fn listeners_of(protocol: Protocol, socket: &mut Socket) -> io::Result<Vec<Listener>> {
    if protocol == Protocol::Udp { udp_listeners(socket) } else { listeners(socket) }
}

/// Those of TCP.
pub fn listeners(socket: &mut Socket) -> io::Result<Vec<Listener>> {
    if !TCP_DIAG.is_in_kernel() {
        return listed("tcp", LISTEN);
    }
    let mut listeners = dump(socket, libc::IPPROTO_TCP, LISTEN, listener)?;
    // A socket's own count has other drops in it too.
    if listeners.iter().any(|it| it.has_overflows) && socket_tables::tcp_counter("ListenOverflows") == Some(0) {
        listeners.iter_mut().for_each(|it| it.has_overflows = false);
    }
    Ok(listeners)
}

/// The UDP sockets that take datagrams from anyone.
pub fn udp_listeners(socket: &mut Socket) -> io::Result<Vec<Listener>> {
    let all =
        if UDP_DIAG.is_in_kernel() { dump(socket, libc::IPPROTO_UDP, CLOSED, listener) } else { listed("udp", CLOSED) };
    Ok(all?.into_iter().map(|it| Listener { backlog: None, has_overflows: false, ..it }).collect())
}

fn listed(protocol: &str, states: u32) -> io::Result<Vec<Listener>> {
    let (rows, has_overflows) =
        (socket_tables::read(protocol, states)?, socket_tables::tcp_counter("ListenOverflows") > Some(0));
    // A socket on `[::]` can share its port with one on an IPv4 address only by leaving IPv4 alone.
    let ipv4_ports: HashSet<u16> = rows.iter().filter(|row| row.own.ip.is_ipv4()).map(|row| row.own.port).collect();
    let listeners = rows.into_iter().map(|row| Listener {
        socket: row.socket,
        address: row.own,
        is_ipv6_only: row.own.ip.is_ipv6() && ipv4_ports.contains(&row.own.port),
        queued: row.queued,
        backlog: None,
        has_overflows,
    });
    Ok(listeners.collect())
}

fn listener(address: Address, message: &Msg, attributes: Attributes) -> Option<Listener> {
    let drops = attributes.bytes(INET_DIAG_SKMEMINFO).and_then(|counts| counts.chunks(4).nth(SK_MEMINFO_DROPS));
    Some(Listener {
        socket: SocketId(message.inode.into()),
        address,
        is_ipv6_only: attributes.bytes(INET_DIAG_SKV6ONLY).is_some_and(|flag| flag != [0]),
        queued: message.rqueue,
        backlog: Some(message.wqueue),
        has_overflows: drops.is_some_and(|count| count != [0; 4]),
    })
}

/// Those that are opening or closing too. Such a one may belong to no process, and its id is then 0.
pub fn connections(socket: &mut Socket) -> io::Result<Vec<Connection>> {
    connected(socket, WITH_PEER)
}

fn connected(socket: &mut Socket, states: u32) -> io::Result<Vec<Connection>> {
    let canonical = |address: Address| Address { ip: address.ip.to_canonical(), ..address };
    let connection =
        |socket, own, peer| Connection { socket, ends: Tuple { source: canonical(own), destination: canonical(peer) } };
    if !TCP_DIAG.is_in_kernel() {
        let rows = socket_tables::read("tcp", states)?.into_iter();
        return Ok(rows.map(|row| connection(row.socket, row.own, row.peer)).collect());
    }
    dump(socket, libc::IPPROTO_TCP, states, |own, message, _| {
        let peer = Address { ip: own.family().ip(&message.sockid.dst)?, port: message.sockid.dport() };
        Some(connection(SocketId(message.inode.into()), own, peer))
    })
}

/// A translated connection has no socket on the node, only a conntrack entry.
pub fn established(socket: &mut Socket, port: u16) -> io::Result<usize> {
    let own = connected(socket, ESTABLISHED)?.iter().filter(|connection| connection.ends.source.port == port).count();
    let original = format!("dport={port}");
    let is_to_port = |line: &String| {
        line.contains(" ESTABLISHED ") && line.split(' ').find(|word| word.starts_with("dport=")) == Some(&original)
    };
    let tracked = File::open("/proc/thread-self/net/nf_conntrack")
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
        let ext = u8::from(states == LISTEN) << (INET_DIAG_SKMEMINFO - 1);
        let header = ReqV2 { family: family.number(), protocol: protocol as u8, ext, states, ..Default::default() };
        kept.extend(netlink::dump(socket, &Request::new().op_tcp_diag_dump(&header), |(message, attributes)| {
            let address = Address { ip: family.ip(&message.sockid.src)?, port: message.sockid.sport() };
            keep(address, &message, Attributes(attributes.get_buf()))
        })?);
    }
    Ok(kept)
}
