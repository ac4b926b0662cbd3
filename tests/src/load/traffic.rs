//! Clients and servers for a busy node. All of it is bounded in count.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use etherparse::PacketBuilder;
use socket2::{Domain, Protocol, Socket, Type};

use crate::{host::Host, network::plan::POD_PORT, wait};

const IPPROTO_RAW: i32 = 255;
/// Where raw SYNs claim to come from. No route leads there.
pub const SPOOFED: &str = "198.51.100.0/24";

/// Conntrack's limit is machine-wide, so closed connections must not linger in it.
pub fn forget_closed_connections(host: &Host) -> Result<()> {
    host.set_net_sysctl("netfilter/nf_conntrack_tcp_timeout_close", "1")
}

/// A thread that accepts on a pod's port, until this is dropped.
pub struct Acceptor(Arc<Socket>);

impl Acceptor {
    pub fn start(pod: &Host) -> Result<Self> {
        let socket =
            Arc::new(Socket::from(pod.in_network(|| Ok(TcpListener::bind((Ipv4Addr::UNSPECIFIED, POD_PORT))?))?));
        socket.listen(4096)?;
        let listener = socket.clone();
        thread::spawn(move || {
            // Both ends reset, so that neither keeps a socket in TIME_WAIT.
            while let Ok((client, _)) = listener.accept() {
                let _ = client.set_linger(Some(Duration::ZERO));
            }
        });
        Ok(Self(socket))
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}

/// Calls `each` with the numbers up to `count`, at `a_second` if it can. Returns the rate that it reached.
pub fn paced(count: u32, a_second: u32, mut each: impl FnMut(u32) -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    for number in 0..count {
        thread::sleep((Duration::from_secs(number.into()) / a_second).saturating_sub(started.elapsed()));
        each(number)?;
    }
    Ok(f64::from(count) / started.elapsed().as_secs_f64())
}

/// Makes one whole handshake from the calling thread's network, and resets the connection.
pub fn connect_and_reset(to: SocketAddr) -> Result<()> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_linger(Some(Duration::ZERO))?;
    match socket.connect_timeout(&to.into(), wait::PATIENCE) {
        Err(error) if error.kind() != std::io::ErrorKind::ConnectionReset => Err(error.into()),
        _ => Ok(()),
    }
}

/// The kernel keeps sending its SYN for as long as the socket is held.
pub fn start_connecting(source_port: u16, to: SocketAddr) -> Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, source_port)).into())?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(rustix::io::Errno::INPROGRESS.raw_os_error()) => Err(error.into()),
        _ => Ok(socket),
    }
}

/// Sends SYNs from [`SPOOFED`], each with a tuple of its own.
pub struct RawSyns {
    socket: Socket,
    to: (Ipv4Addr, u16),
    packet: Vec<u8>,
}

impl RawSyns {
    pub fn new(from: &Host, to: (Ipv4Addr, u16)) -> Result<Self> {
        let socket =
            from.in_network(|| Ok(Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::from(IPPROTO_RAW)))?))?;
        Ok(Self { socket, to, packet: Vec::new() })
    }

    pub fn send(&mut self, number: u32, sequence: u32) -> Result<()> {
        let (source, port) =
            (Ipv4Addr::new(198, 51, 100, 1 + (number / 50_000) as u8), 10_000 + (number % 50_000) as u16);
        self.packet.clear();
        let syn =
            PacketBuilder::ipv4(source.octets(), self.to.0.octets(), 64).tcp(port, self.to.1, sequence, 1024).syn();
        syn.write(&mut self.packet, &[])?;
        self.socket.send_to(&self.packet, &SocketAddr::from((self.to.0, 0)).into())?;
        Ok(())
    }

    /// Distinct for each number.
    pub fn sequence(number: u32) -> u32 {
        number.wrapping_mul(0x9e37_79b1)
    }
}
