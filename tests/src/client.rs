//! One TCP connection or UDP flow from a host, and what the client saw of it.

use std::{
    io::{BufRead, BufReader, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use socket2::{Domain, Socket, Type};

use crate::{
    host::Host,
    udp::{self, Datagrams},
    wait,
};

/// How long a client waits when it should get nothing: enough to send its SYN a second time.
pub const SILENCE: Duration = Duration::from_millis(1500);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Sees {
    /// The server of this name answered.
    Greeting(String),
    /// The handshake finished and nothing followed.
    Hang,
    Timeout,
    Refused,
    Unreachable,
    /// No source port was free.
    NoPort,
}

impl Sees {
    pub fn greeting(server: &str) -> Self {
        Self::Greeting(server.into())
    }
}

#[derive(Clone, Copy)]
pub struct Dial {
    pub to: SocketAddr,
    /// Zero lets the kernel choose.
    pub source_port: u16,
    /// `None` for TCP.
    pub udp: Option<Datagrams>,
}

pub struct Connection {
    pub saw: Sees,
    pub started: Instant,
    pub source_port: u16,
    /// Keeps an established connection, and so its conntrack entry, alive.
    _stream: Option<TcpStream>,
}

impl Dial {
    pub fn to(to: SocketAddr) -> Self {
        Self { to, source_port: 0, udp: None }
    }

    pub fn udp(to: SocketAddr) -> Self {
        Self { udp: Some(Datagrams::default()), ..Self::to(to) }
    }

    /// Connects once, and fails unless the client sees `expected`.
    pub fn expect(self, from: &Host, expected: &Sees) -> Result<Connection> {
        let (handshake, greeting) = match expected {
            Sees::Timeout if self.udp.is_some() => (SILENCE / 3, SILENCE),
            Sees::Timeout => (SILENCE, SILENCE),
            Sees::Hang => (wait::PATIENCE, SILENCE),
            _ => (wait::PATIENCE, wait::PATIENCE),
        };
        let connection = from.in_network(|| self.connect(handshake, greeting))?;
        let (from, to, saw) = (from.name(), self.to, &connection.saw);
        ensure!(saw == expected, "{from} → {to}: expected {expected:?}, saw {saw:?}");
        Ok(connection)
    }

    /// Connects until the client sees `expected`, for links that are still coming up.
    pub fn wait_for(self, from: &Host, expected: &Sees) -> Result<()> {
        let limit = Duration::from_millis(250);
        wait::until(&format!("{expected:?} from {} to {}", from.name(), self.to), || {
            let saw = from.in_network(|| self.connect(limit, limit))?.saw;
            Ok((saw == *expected).then_some(()))
        })
    }

    /// Connects from the calling thread's network, waiting so long for each stage.
    pub fn connect(self, handshake: Duration, greeting: Duration) -> Result<Connection> {
        if let Some(datagrams) = self.udp {
            let (socket, started) = (udp::connect(self.source_port, self.to)?, Instant::now());
            let (saw, source_port) = (datagrams.exchange(&socket, handshake)?, socket.local_addr()?.port());
            return Ok(Connection { saw, started, source_port, _stream: None });
        }
        let socket = Socket::new(Domain::for_address(self.to), Type::STREAM, None)?;
        let any: IpAddr = match self.to {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        socket.set_reuse_address(true)?;
        match socket.bind(&SocketAddr::new(any, self.source_port).into()) {
            // With no port free, it is `connect` that a client sees fail.
            Err(error) if error.kind() == ErrorKind::AddrInUse && self.source_port == 0 => {}
            bound => bound?,
        }
        let source_port = socket.local_addr()?.as_socket().context("not an IP socket")?.port();
        let started = Instant::now();
        let (saw, stream) = match socket.connect_timeout(&self.to.into(), handshake) {
            Ok(()) => {
                let stream = TcpStream::from(socket);
                (read_greeting(&stream, greeting)?, Some(stream))
            }
            Err(error) => match error.kind() {
                ErrorKind::TimedOut => (Sees::Timeout, None),
                ErrorKind::ConnectionRefused => (Sees::Refused, None),
                ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => (Sees::Unreachable, None),
                ErrorKind::AddrNotAvailable if self.source_port == 0 => (Sees::NoPort, None),
                _ => return Err(error).context(format!("cannot connect to {}", self.to)),
            },
        };
        Ok(Connection { saw, started, source_port, _stream: stream })
    }
}

fn read_greeting(stream: &TcpStream, limit: Duration) -> Result<Sees> {
    stream.set_read_timeout(Some(limit))?;
    let mut line = String::new();
    match BufReader::new(stream).read_line(&mut line) {
        Ok(_) => Ok(Sees::greeting(line.trim_end())),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Sees::Hang),
        Err(error) => Err(error).context("cannot read the server's greeting"),
    }
}
