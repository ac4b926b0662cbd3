//! Connections whose two ends a test holds, so that it decides what each sends and reads.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream},
    time::Duration,
};

use anyhow::{Result, bail};
use socket2::{Domain, Protocol, SockRef, Socket, Type};

use crate::{
    Lab,
    cluster::objects::{Pod, Service},
    host::Host,
    network::plan::{Node, POD_PORT},
    wait,
};

pub const NAME: &str = "db";
pub const NODE_PORT: u16 = 30500;

/// A pod of the Service `db`, whose listening socket this process has.
pub struct Database {
    pub host: Host,
    pub listener: TcpListener,
}

pub struct Ends {
    pub client: TcpStream,
    pub server: TcpStream,
}

pub fn pod(name: &str, node: Node) -> Pod {
    Pod { name: name.into(), app: NAME.into(), node, serves: false, ..Pod::default() }
}

pub fn service() -> Service {
    Service { name: NAME.into(), app: NAME.into(), node_port: NODE_PORT, cluster_ip: 50, ..Service::default() }
}

impl Database {
    pub fn start(lab: &mut Lab, name: &str, node: Node) -> Result<Self> {
        lab.apply_pod(Pod { ready: false, ..pod(name, node) })?;
        let host = lab.network.host(name)?.clone();
        let listener = host.in_network(|| Ok(TcpListener::bind((Ipv6Addr::UNSPECIFIED, POD_PORT))?))?;
        lab.apply_pod(pod(name, node))?;
        lab.apply_service(service())?;
        lab.sync().map(|()| Self { host, listener })
    }

    /// Returns once a byte has gone each way.
    pub fn connect(&self, from: &Host, to: SocketAddr) -> Result<Ends> {
        let client = from.in_network(|| Ok(TcpStream::connect_timeout(&to, wait::PATIENCE)?))?;
        let ends = Ends { client, server: self.listener.accept()?.0 };
        for end in [&ends.client, &ends.server] {
            end.set_read_timeout(Some(wait::PATIENCE))?;
            end.set_nodelay(true)?;
        }
        ends.exchange(1).map(|()| ends)
    }

    /// Has the pod send one byte that lies so far ahead of its data.
    pub fn send_stray(&self, ends: &Ends, ahead: u32) -> Result<()> {
        let (own, peer) = (ipv4(ends.server.local_addr()?)?, ipv4(ends.server.peer_addr()?)?);
        let raw = self.host.in_network(|| Ok(Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::TCP))?))?;
        raw.set_read_timeout(Some(wait::PATIENCE))?;
        // The client's next segment shows the numbers.
        transfer(&ends.client, &ends.server, 1)?;
        let mut seen = [0; 40];
        while (&raw).read(&mut seen).map(|_| seen[20..22] != peer.port().to_be_bytes())? {}
        let number = |at: usize| u32::from_be_bytes([seen[at], seen[at + 1], seen[at + 2], seen[at + 3]]);
        let mut segment = [own.port().to_be_bytes(), peer.port().to_be_bytes()].concat();
        segment.extend([number(28).wrapping_add(ahead), number(24).wrapping_add(1)].map(u32::to_be_bytes).concat());
        segment.extend([0x50, 0x10, 1, 0, 0, 0, 0, 0, 0, 0]);
        let pseudo_header = [own.ip().octets(), peer.ip().octets(), [0, 6, 0, segment.len() as u8]].concat();
        let words = pseudo_header.chunks(2).chain(segment.chunks(2)).map(|it| u32::from(it[0]) << 8 | u32::from(it[1]));
        let checksum = !(((words.sum::<u32>() - 1) % 0xffff + 1) as u16);
        segment[16..18].copy_from_slice(&checksum.to_be_bytes());
        Ok(raw.send_to(&segment, &SocketAddrV4::new(*peer.ip(), 0).into()).map(drop)?)
    }
}

fn ipv4(address: SocketAddr) -> Result<SocketAddrV4> {
    let ip: Ipv4Addr = match address.ip().to_canonical() {
        std::net::IpAddr::V4(ip) => ip,
        other => bail!("{other} is not IPv4"),
    };
    Ok(SocketAddrV4::new(ip, address.port()))
}

impl Ends {
    /// So many bytes go each way. They must fit the sockets' buffers.
    pub fn exchange(&self, bytes: usize) -> Result<()> {
        transfer(&self.client, &self.server, bytes)?;
        transfer(&self.server, &self.client, bytes)
    }

    pub fn client_port(&self) -> Result<u16> {
        Ok(self.client.local_addr()?.port())
    }
}

pub fn send(mut end: &TcpStream, bytes: usize) -> Result<()> {
    Ok(end.write_all(&vec![0; bytes])?)
}

pub fn receive(mut end: &TcpStream, bytes: usize) -> Result<()> {
    Ok(end.read_exact(&mut vec![0; bytes])?)
}

pub fn transfer(from: &TcpStream, to: &TcpStream, bytes: usize) -> Result<()> {
    send(from, bytes).and_then(|()| receive(to, bytes))
}

/// Closes it with a reset.
pub fn abort(end: TcpStream) -> Result<()> {
    Ok(SockRef::from(&end).set_linger(Some(Duration::ZERO))?)
}
