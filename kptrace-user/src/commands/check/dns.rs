//! Asks a DNS server one question, to see whether it answers.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    net::SocketAddr,
    time::Duration,
};

use linux::node::resolver;
use model::dns::{Header, ResponseCode};
use tokio::{io::Interest, net::UdpSocket, time::timeout};

/// A cluster's DNS answers this by itself. Any other server's answer shows as well that it was reached.
const NAME: &str = "kubernetes.default.svc.cluster.local";

/// Asks twice, and then waits for ever. The second query comes late enough in `limit` to count as a new try.
pub async fn ask(socket: &UdpSocket, server: SocketAddr, limit: Duration) -> io::Result<ResponseCode> {
    let id = RandomState::new().hash_one(server) as u16;
    let query = resolver::address_query(id, NAME)?;
    socket.connect(server).await?;
    send(socket, &query).await?;
    if let Ok(answered) = timeout(limit.mul_f32(0.55), response(socket, id)).await {
        return answered;
    }
    send(socket, &query).await?;
    response(socket, id).await
}

/// A local firewall's drop is an error to a UDP sender alone. It is left to the trace, as a SYN's is.
async fn send(socket: &UdpSocket, query: &[u8]) -> io::Result<()> {
    match socket.send(query).await {
        Err(error) if error.kind() != io::ErrorKind::PermissionDenied => Err(error),
        _ => Ok(()),
    }
}

async fn response(socket: &UdpSocket, id: u16) -> io::Result<ResponseCode> {
    let mut header = [0; 12];
    loop {
        // An ICMP error makes a socket ready without making it readable.
        socket.ready(Interest::READABLE | Interest::ERROR).await?;
        socket.take_error()?.map_or(Ok(()), Err)?;
        match socket.try_recv(&mut header).map(|length| Header::parse(&header[..length])) {
            Ok(Some(Header { id: own, response: Some(code) })) if own == id => return Ok(code),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
    }
}
