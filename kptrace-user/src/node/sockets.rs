//! TCP sockets, from the kernel's socket diagnostics.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
};

use netlink_bindings::inet_diag::{Msg, ReqV2, Request};

use crate::{
    facts::node::Listener,
    net::{Address, Family, SocketId},
    netlink::{self, Attributes, Socket},
};

const ESTABLISHED: u32 = 1;
const LISTEN: u32 = 10;
const IPV6_ONLY: u16 = 11;

/// Those of the namespace that `socket` is in.
pub fn listeners(socket: &mut Socket) -> io::Result<Vec<Listener>> {
    tcp(socket, LISTEN, |address, message, attributes| {
        Some(Listener {
            socket: SocketId(message.inode.into()),
            address,
            is_ipv6_only: attributes.bytes(IPV6_ONLY).is_some_and(|flag| flag != [0]),
            queued: message.rqueue,
            backlog: message.wqueue,
        })
    })
}

/// A translated connection has no socket on the node, only a conntrack entry.
pub fn established(socket: &mut Socket, port: u16) -> io::Result<usize> {
    let own = tcp(socket, ESTABLISHED, |address, _, _| (address.port == port).then_some(()))?.len();
    let original = format!("dport={port}");
    let is_to_port = |line: &String| {
        line.contains(" ESTABLISHED ") && line.split(' ').find(|word| word.starts_with("dport=")) == Some(&original)
    };
    let tracked = File::open("/proc/net/nf_conntrack")
        .map(|file| BufReader::new(file).lines().map_while(Result::ok).filter(is_to_port).count());
    Ok(own.max(tracked.unwrap_or(0)))
}

fn tcp<T>(
    socket: &mut Socket,
    state: u32,
    keep: impl Fn(Address, &Msg, Attributes) -> Option<T>,
) -> io::Result<Vec<T>> {
    let mut kept = Vec::new();
    for family in Family::BOTH {
        let header = ReqV2 {
            family: family.number(),
            protocol: libc::IPPROTO_TCP as u8,
            states: 1 << state,
            ..Default::default()
        };
        kept.extend(netlink::dump(socket, &Request::new().op_tcp_diag_dump(&header), |(message, attributes)| {
            let address = Address { ip: family.ip(&message.sockid.src)?, port: message.sockid.sport() };
            keep(address, &message, Attributes(attributes.get_buf()))
        })?);
    }
    Ok(kept)
}
