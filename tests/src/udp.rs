//! The lab's UDP client and servers. Each datagram starts as a DNS query, whatever its port.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use serde::Deserialize;
use socket2::SockRef;

use crate::client::Sees;

/// It must appear in no output and no recording.
pub const QUESTION: &[u8] = b"\x06secret\x07example\0\0\x01\0\x01";
const HEADER: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Behaviour {
    /// Sends DNS's header back as a response, with the server's name after it.
    Answers,
    /// The same with the code SERVFAIL.
    Fails,
    /// Reads, and never answers.
    Silent,
    /// Never reads, and has the smallest buffer.
    Stuck,
}

impl Behaviour {
    pub fn serve(self, name: &str, listen: SocketAddr) -> Result<()> {
        let socket = UdpSocket::bind(listen)?;
        SockRef::from(&socket).set_recv_buffer_size(if self == Self::Stuck { 0 } else { 1 << 20 })?;
        eprintln!("listening on {listen}");
        let mut buffer = [0; 1 << 16];
        loop {
            if self == Self::Stuck {
                thread::park();
                continue;
            }
            let (_, client) = socket.recv_from(&mut buffer)?;
            (buffer[2], buffer[3]) = (0x81, if self == Self::Fails { 2 } else { 0 });
            if self != Self::Silent {
                // A reply that a rule stops is no reason to stop serving.
                let _ = socket.send_to(&[&buffer[..HEADER], name.as_bytes()].concat(), client);
            }
        }
    }
}

/// What a client sends.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Datagrams {
    pub count: u16,
    /// Each is filled up to this size.
    pub bytes: usize,
}

impl Default for Datagrams {
    fn default() -> Self {
        Self { count: 1, bytes: 0 }
    }
}

pub fn query(id: u16, bytes: usize) -> Vec<u8> {
    let mut query = [&id.to_be_bytes()[..], &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0], QUESTION].concat();
    query.resize(query.len().max(bytes), 0);
    query
}

/// A socket of the calling thread's network, which takes replies only from `to`.
pub fn connect(source_port: u16, to: SocketAddr) -> Result<UdpSocket> {
    let any: IpAddr = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, source_port))?;
    socket.connect(to).with_context(|| format!("cannot send to {to}"))?;
    Ok(socket)
}

impl Datagrams {
    /// Sends them, and waits for the first reply.
    pub fn exchange(self, socket: &UdpSocket, limit: Duration) -> Result<Sees> {
        socket.set_read_timeout(Some(limit))?;
        let send = |id| match socket.send(&query(id, self.bytes)) {
            // A rule of the client's own has dropped it.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
            sent => sent.map(drop),
        };
        let mut reply = [0; 512];
        match (1..=self.count).try_for_each(send).and_then(|()| socket.recv(&mut reply)) {
            // A real server's response has the question, and no name.
            Ok(_) if reply[HEADER..].starts_with(QUESTION) => Ok(Sees::greeting("a real server")),
            Ok(length) => Ok(Sees::greeting(&String::from_utf8_lossy(&reply[HEADER.min(length)..length]))),
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock => Ok(Sees::Timeout),
                ErrorKind::ConnectionRefused => Ok(Sees::Refused),
                ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => Ok(Sees::Unreachable),
                _ => Err(error).context("cannot exchange a datagram"),
            },
        }
    }
}
