//! Measures the largest packet that reaches a peer and comes back, with ICMP echoes that may not be fragmented.
//!
//! The peer's kernel answers them, so no application reads anything.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    io,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
    thread,
    time::{Duration, Instant},
};

use model::check::PathMtu;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, ipproto, sockopt};

/// Each holds a socket.
const MAX_PEERS: usize = 256;
const SMALL: u16 = 100;
/// So many sizes are tried at once between the largest that has passed and the smallest that has not.
const STEPS: u16 = 16;
/// A size counts as lost only after so many tries.
const TRIES: u8 = 3;
const MAX_ROUNDS: usize = 10;
const ROUND: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(2);

struct Search {
    peer: IpAddr,
    socket: OwnedFd,
    id: [u8; 2],
    passed: u16,
    /// What the kernel takes the path's MTU to be. An ICMP error lowers it.
    expected: u16,
    /// How often each size has been sent.
    tries: BTreeMap<u16, u8>,
}

/// From the calling thread's network. A peer that answers no echo is left out. It blocks for up to 2.5 s.
pub fn measure(peers: impl IntoIterator<Item = IpAddr>) -> io::Result<BTreeMap<IpAddr, PathMtu>> {
    let mut searches: Vec<_> = peers.into_iter().take(MAX_PEERS).map(Search::new).collect::<io::Result<_>>()?;
    for _ in 0..MAX_ROUNDS {
        let mut open = Vec::new();
        for search in &mut searches {
            if search.send_round()? {
                open.push(search);
            }
        }
        let started = Instant::now();
        while !open.is_empty() && started.elapsed() < ROUND {
            thread::sleep(POLL);
            open.retain_mut(|search| search.receive());
        }
    }
    Ok(searches.iter().filter_map(|search| Some((search.peer, search.result()?))).collect())
}

impl Search {
    fn new(peer: IpAddr) -> io::Result<Self> {
        let (family, protocol) =
            if peer.is_ipv4() { (AddressFamily::INET, ipproto::ICMP) } else { (AddressFamily::INET6, ipproto::ICMPV6) };
        let socket =
            net::socket_with(family, SocketType::RAW, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, Some(protocol))?;
        match peer {
            IpAddr::V4(_) => sockopt::set_ip_mtu_discover(&socket, sockopt::Ipv4PathMtuDiscovery::DO)?,
            IpAddr::V6(_) => sockopt::set_ipv6_mtu_discover(&socket, sockopt::Ipv6PathMtuDiscovery::DO)?,
        }
        let id = (RandomState::new().hash_one(peer) as u16).to_be_bytes();
        Ok(Self { peer, socket, id, passed: 0, expected: 0, tries: BTreeMap::new() })
    }

    /// The smallest size that has been tried and has not passed.
    fn failing(&self) -> Option<(u16, u8)> {
        let mut above = self.tries.iter().filter(|(size, _)| (self.passed + 1..=self.expected).contains(*size));
        above.next().map(|(size, tries)| (*size, *tries))
    }

    /// Returns false if there is nothing left to learn.
    fn send_round(&mut self) -> io::Result<bool> {
        // Connecting again looks the route up again, with what ICMP errors have taught.
        net::connect(&self.socket, &SocketAddr::new(self.peer, 0))?;
        let mtu = if self.peer.is_ipv4() { sockopt::ip_mtu(&self.socket) } else { sockopt::ipv6_mtu(&self.socket) }?;
        self.expected = mtu.min(u16::MAX as u32 - 1) as u16;
        let sizes: Vec<u16> = match self.failing() {
            _ if self.passed >= self.expected => return Ok(false),
            Some((size, TRIES..)) if self.passed == 0 || size == self.passed + 1 => return Ok(false),
            Some((size, _)) if self.passed != 0 => {
                (self.passed + 1..size).step_by((size - self.passed).div_ceil(STEPS).into()).chain([size]).collect()
            }
            _ => vec![SMALL, self.expected],
        };
        for size in sizes {
            *self.tries.entry(size).or_default() += 1;
            // An echo that a rule or an earlier ICMP error stops is one that gets no answer.
            let _ = net::send(&self.socket, &self.echo(size), SendFlags::empty());
        }
        Ok(true)
    }

    /// Its sequence number is its size.
    fn echo(&self, size: u16) -> Vec<u8> {
        let (kind, ip_header) = if self.peer.is_ipv4() { (8, 20) } else { (128, 40) };
        // The kernel fills in ICMPv6's checksum. The padding is zeros, and adds nothing to ICMP's.
        let sum = (u32::from(kind) << 8) + u32::from(u16::from_be_bytes(self.id)) + u32::from(size);
        let checksum = !(((sum + 0xfffe) % 0xffff + 1) as u16);
        let mut echo = [[kind, 0], checksum.to_be_bytes(), self.id, size.to_be_bytes()].concat();
        echo.resize(usize::from(size.saturating_sub(ip_header)).max(echo.len()), 0);
        echo
    }

    /// Returns whether an answer is still awaited.
    fn receive(&mut self) -> bool {
        let mut packet = [0; 32];
        while net::recv(&self.socket, &mut packet, RecvFlags::empty()).is_ok() {
            // Only IPv4 hands over its own header.
            let (reply, icmp) = if self.peer.is_ipv4() { (0, &packet[20..]) } else { (129, &packet[..]) };
            if icmp[0] == reply && icmp[4..6] == self.id {
                self.passed = self.passed.max(u16::from_be_bytes([icmp[6], icmp[7]]));
            }
        }
        self.failing().is_some()
    }

    fn result(&self) -> Option<PathMtu> {
        let is_lost = self
            .tries
            .range(self.passed..=self.expected.max(self.passed))
            .any(|(size, tries)| *size > self.passed && *tries >= TRIES);
        (self.passed != 0)
            .then_some(PathMtu { passed: self.passed, expected: if is_lost { self.expected } else { self.passed } })
    }
}
