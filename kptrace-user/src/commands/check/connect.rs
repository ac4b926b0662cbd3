//! Opens a connection to each destination, side by side, and sends nothing on it. In UDP it sends a DNS query.

use std::{
    collections::HashSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    time::Duration,
};

use host::allow_many_descriptors;
use linux::{netlink::Socket, node::sockets};
use model::{
    check::Probe,
    dns::ResponseCode,
    net::{Address, Protocol, Tuple},
};
use tokio::{
    net::{TcpSocket, TcpStream},
    time::{sleep, timeout},
};

use super::dns;

/// SYNs leave in bursts, so that the probes' buffer is read in between and no server's queue fills.
pub const BURST: usize = 32;
pub const PAUSE: Duration = Duration::from_millis(2);
/// Each connection holds a descriptor and a port, and the rest of kptrace needs descriptors too.
const MAX_AT_ONCE: u64 = 4096;
const SPARE_DESCRIPTORS: u64 = 128;

#[derive(Clone, Copy)]
pub struct Target {
    pub protocol: Protocol,
    pub address: Address,
    /// Whether it is any other address than one of this node's NodePorts.
    pub is_remote: bool,
    /// Whether a socket of the node would get the SYN if no rule translated it.
    pub has_listener: bool,
}

impl Target {
    pub fn remote(protocol: Protocol, address: Address) -> Self {
        Self { protocol, address, is_remote: true, has_listener: false }
    }
}

pub struct Connection {
    pub destination: Address,
    /// `None` if no socket could be made.
    pub source: Option<Address>,
    pub ending: Ending,
}

impl Connection {
    pub fn into_probe(self) -> Probe {
        Probe {
            source_port: self.source.map_or(0, |source| source.port),
            failure: self.ending.failure(),
            is_undecided: self.ending.is_undecided(),
            is_unrouted: matches!(&self.ending, Ending::Failed(error) if error.kind() != io::ErrorKind::ConnectionRefused),
            dns_response: if let Ending::Responded(code) = self.ending { Some(code) } else { None },
            ..Probe::new(self.destination)
        }
    }
}

#[derive(Debug)]
pub enum Ending {
    Connected,
    /// The other end of the connection is a socket on that very port of the node.
    ConnectedToListener,
    /// A DNS server has answered.
    Responded(ResponseCode),
    TimedOut(Duration),
    Failed(io::Error),
    /// Something went wrong that says nothing of the NodePort.
    Undecided(io::Error),
}

impl Ending {
    /// As the rest of a sentence, unless it connected.
    pub fn failure(&self) -> Option<String> {
        match self {
            Self::Connected | Self::ConnectedToListener | Self::Responded(_) => None,
            Self::TimedOut(limit) => Some(format!("got no answer in {limit:?}")),
            Self::Failed(error) => Some(format!("failed: {}", error.kind())),
            Self::Undecided(error) => Some(format!("could not be made: {error}")),
        }
    }

    pub fn is_undecided(&self) -> bool {
        matches!(self, Self::Undecided(_))
            || matches!(self, Self::Failed(error) if error.kind() == io::ErrorKind::AddrNotAvailable)
    }
}

/// The address from which this node would connect. Connecting a UDP socket sends nothing.
pub fn source_for(destination: Address) -> Option<IpAddr> {
    let socket = UdpSocket::bind((unspecified(destination), 0)).ok()?;
    socket.connect((destination.ip, destination.port)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

fn unspecified(like: Address) -> IpAddr {
    if like.ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

pub async fn all(targets: Vec<Target>, limit: Duration) -> io::Result<Vec<Connection>> {
    let mut connections = Vec::new();
    for batch in targets.chunks(at_once()) {
        let mut tasks = Vec::new();
        for burst in batch.chunks(BURST) {
            tasks.extend(burst.iter().map(|target| tokio::spawn(one(*target, limit))));
            sleep(PAUSE).await;
        }
        let mut ended = futures::future::try_join_all(tasks).await?;
        find_listeners(&mut ended)?;
        connections.extend(ended.into_iter().map(|(connection, _)| connection));
    }
    Ok(connections)
}

fn at_once() -> usize {
    allow_many_descriptors().saturating_sub(SPARE_DESCRIPTORS).clamp(1, MAX_AT_ONCE) as usize
}

/// The stream is kept open if a listener may be at its other end.
async fn one(target: Target, limit: Duration) -> (Connection, Option<TcpStream>) {
    let (connection, stream) = complete(target, bind(target), limit).await;
    (connection, stream.filter(|_| target.has_listener))
}

pub async fn complete(
    target: Target,
    bound: io::Result<(Bound, Address)>,
    limit: Duration,
) -> (Connection, Option<TcpStream>) {
    let destination = target.address;
    let (socket, source) = match bound {
        Ok(bound) => bound,
        Err(error) => return (Connection { destination, source: None, ending: Ending::Undecided(error) }, None),
    };
    let server = SocketAddr::new(destination.ip, destination.port);
    let socket = match socket {
        Bound::Tcp(socket) => socket,
        Bound::Udp(socket) => {
            let answered = timeout(limit, dns::ask(&socket, server, limit)).await;
            let ending =
                answered.map_or(Ending::TimedOut(limit), |it| it.map_or_else(Ending::Failed, Ending::Responded));
            return (Connection { destination, source: Some(source), ending }, None);
        }
    };
    let (ending, stream) = match timeout(limit, socket.connect(server)).await {
        Ok(Ok(stream)) => (Ending::Connected, Some(stream)),
        // A server that accepts and resets at once has completed the handshake all the same.
        Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionReset && !target.has_listener => {
            (Ending::Connected, None)
        }
        Ok(Err(error)) => (Ending::Failed(error), None),
        Err(_) => (Ending::TimedOut(limit), None),
    };
    (Connection { destination, source: Some(source), ending }, stream)
}

pub enum Bound {
    Tcp(TcpSocket),
    Udp(tokio::net::UdpSocket),
}

/// Binding first gives the source port by which the trace is matched, even if connecting fails.
pub fn bind(target: Target) -> io::Result<(Bound, Address)> {
    let destination = target.address;
    let own = SocketAddr::new(if target.is_remote { unspecified(destination) } else { destination.ip }, 0);
    let (source, socket) = if target.protocol == Protocol::Udp {
        let socket = UdpSocket::bind(own)?;
        socket.set_nonblocking(true)?;
        (socket.local_addr()?, Bound::Udp(socket.try_into()?))
    } else {
        let socket = if destination.ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.bind(own)?;
        (socket.local_addr()?, Bound::Tcp(socket))
    };
    match Address::from(source) {
        // With no rule in the way, this socket would connect to itself. It holds that port while another is chosen.
        source if source == destination => bind(target),
        source => Ok((socket, source)),
    }
}

/// The kernel's list of sockets tells who answered, and needs no privileges.
fn find_listeners(ended: &mut [(Connection, Option<TcpStream>)]) -> io::Result<()> {
    if ended.iter().all(|(_, stream)| stream.is_none()) {
        return Ok(());
    }
    let on_node: HashSet<Tuple> = sockets::connections(&mut Socket::new())?.into_iter().map(|it| it.ends).collect();
    for (connection, stream) in ended {
        let (Some(source), Some(stream)) = (connection.source, stream) else { continue };
        if on_node.contains(&Tuple { source: connection.destination, destination: source }) {
            connection.ending = Ending::ConnectedToListener;
        } else if stream.take_error()?.is_some() {
            connection.ending = Ending::Undecided(io::Error::other(
                "it was reset, which hides whether the Service or a process of the node answered",
            ));
        }
    }
    Ok(())
}
